#!/usr/bin/env bash
# Train on hosts of eight GPUs. The job's last SERVERS hosts (1 by default) each run a vLLM server, and the others train.
# From the repository's root, on a file system that all hosts see, and with the environment active:
#   sbatch --nodes 2 configs/launch/slurm.sh configs/qwen3_30b_full.yaml [key.sub=value ...]
#   SERVERS=4 sbatch --nodes 20 configs/launch/slurm.sh configs/qwen3_235b.yaml
# A requeued job resumes by itself. To continue in a new job, add output_dir=runs/slurm-FIRST_JOB_ID.
#SBATCH --job-name=replay
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue
set -euo pipefail
source configs/launch/vllm.sh
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840  # the seconds that the ranks get for saving after the signal

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=$((${#hosts[@]} - ${SERVERS:-1}))
if ((trainers < 1 || trainers >= ${#hosts[@]})); then
  echo "error: Each server takes a whole host, so SERVERS must be at least 1, and less than sbatch's --nodes." >&2
  exit 2
fi

for host in "${hosts[@]:trainers}"; do
  start_server "$host" 8 srun --nodes=1 --ntasks=1 --nodelist="$host" --cpu-bind=none
done
wait_for_servers
srun --nodes="$trainers" --ntasks="$trainers" --nodelist="$(IFS=,; echo "${hosts[*]:0:trainers}")" \
  --cpu-bind=none --kill-on-bad-exit=1 \
  bash -c 'exec accelerate launch --machine_rank "$SLURM_PROCID" "$@"' trainer \
  --config_file configs/accelerate/multi_node.yaml --main_process_ip "${hosts[0]}" \
  --num_machines "$trainers" --num_processes "$((8 * trainers))" \
  train.py --config "$recipe" "output_dir=runs/slurm-$SLURM_JOB_ID" resume=true "${settings[@]}"
