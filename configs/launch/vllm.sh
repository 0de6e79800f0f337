# Sourced by the scripts beside it, whose arguments are a recipe and its settings.
# VLLM is the path of the vllm command, which may lie in another environment. VLLM_SERVER_PORT is where it listens.

recipe=${1:?Give a recipe, such as configs/qwen3_30b_lora.yaml, and then any settings.}
settings=("${@:2}")
# A mistake in the settings shows here, before the server takes minutes to load.
printed=$(python train.py --config "$recipe" "${settings[@]}" --print-config)
read -r lora_rank model < <(
  python -c 'import sys, yaml; m = yaml.safe_load(sys.stdin)["model"]; print(m["lora"]["rank"], m["name"])' <<<"$printed"
)

flags=(--enable-scale-out --enable-return-routed-experts --return-sampling-mask)
flags+=(--logprobs-mode processed_logprobs --max-logprobs 64)
export VLLM_SERVER_DEV_MODE=1 # Anyone who can reach the port can replace the weights.
if ((lora_rank)); then
  for ((room = 8; room < lora_rank; room *= 2)); do :; done # vLLM takes only some ranks
  flags+=(--enable-lora --max-lora-rank "$room")
  export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
else
  flags+=(--weight-transfer-config '{"backend": "nccl"}')
fi

port=${VLLM_SERVER_PORT:-8000} urls=() servers=()
command -v curl >/dev/null || { echo "error: This script needs curl." >&2; exit 2; }
trap 'kill "${servers[@]}" 2>/dev/null || true; wait' EXIT

is_up() { curl --silent --fail --max-time 10 --noproxy '*' --output /dev/null "$1/health"; }

# start_server ADDRESS GPUS PREFIX...: the server ends with the script.
start_server() {
  local url=http://$1:$port
  if is_up "$url"; then
    echo "error: A server already answers at $url. Stop it, or set VLLM_SERVER_PORT." >&2
    exit 2
  fi
  "${@:3}" "${VLLM:-vllm}" serve "$model" --host "$1" --port "$port" --tensor-parallel-size "$2" "${flags[@]}" &
  urls+=("$url") servers+=($!)
}

# Returns once all answer, and puts their addresses among the settings.
wait_for_servers() {
  local number IFS=,
  for number in "${!urls[@]}"; do
    until is_up "${urls[number]}"; do
      kill -0 "${servers[number]}" 2>/dev/null || { echo "error: ${urls[number]} ended before it was ready." >&2; exit 1; }
      sleep 1
    done
  done
  settings=("sampler.server.url=${urls[*]}" "${settings[@]}")
}
