#!/usr/bin/env bash
# Train on GPUs 0 to 3 of this host, with a vLLM server on GPUs 4 to 7. From the repository's root:
#   configs/launch/one_host.sh configs/qwen3_30b_lora.yaml [key.sub=value ...]
set -euo pipefail
source configs/launch/vllm.sh

start_server 127.0.0.1 4 env CUDA_VISIBLE_DEVICES=4,5,6,7
wait_for_servers
accelerate launch --config_file configs/accelerate/eight_gpus.yaml --num_processes 4 --gpu_ids 0,1,2,3 \
  train.py --config "$recipe" "${settings[@]}"
