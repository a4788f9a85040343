# Shared by the two P/D examples. They run on GPUs 0 and 1, or on a CPU after `make demo`.
set -euo pipefail
if [ -z "${VIRTUAL_ENV:-}" ] && ! command -v vllm >/dev/null; then
  PATH=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH
fi
MODEL=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
PREFILL_PORT=${PREFILL_PORT:-8100} DECODE_PORT=${DECODE_PORT:-8200} PORT=${PORT:-8000}
FOLDER=$(mktemp -d)
SOCKET=$FOLDER/kvtier.sock
ENGINE=(vllm serve "$MODEL" --host 127.0.0.1 --enable-prompt-tokens-details)
# Only so that two requests show kvtier's reuse rather than the device's. Leave it out to serve.
ENGINE+=(--no-enable-prefix-caching)
BUFFER=cuda
if ! nvidia-smi >/dev/null 2>&1; then
  BUFFER=cpu
  ENGINE+=(--enforce-eager --dtype float32 --kv-cache-memory-bytes 500000000)
  export VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_ENABLE_V1_MULTIPROCESSING=0
  export UCX_NET_DEVICES=lo UCX_TLS=tcp,sm,self
fi
export VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1
trap 'kill $(jobs -p) 2>/dev/null; wait; echo "The logs are in $FOLDER"' EXIT

# start NAME COMMAND ...
start() { "${@:2}" >"$FOLDER/$1.log" 2>&1 & STARTED+=($!); }

wait_for() {
  until curl --silent --fail --noproxy '*' "http://127.0.0.1:$1/health" >/dev/null; do
    for pid in "${STARTED[@]}"; do
      kill -0 "$pid" 2>/dev/null || { echo "A process has ended" >&2; exit 1; }
    done
    sleep 1
  done
}

route_and_ask() {
  echo "Waiting for the engines (about a minute)"
  wait_for "$PREFILL_PORT"
  wait_for "$DECODE_PORT"
  start router vllm-router --host 127.0.0.1 --port "$PORT" --prometheus-host 127.0.0.1 \
    --policy round_robin --vllm-pd-disaggregation \
    --prefill "http://127.0.0.1:$PREFILL_PORT" --decode "http://127.0.0.1:$DECODE_PORT"
  wait_for "$PORT"
  for turn in first second; do
    reply=$(curl --silent --fail --noproxy '*' "http://127.0.0.1:$PORT/v1/completions" \
      --header 'Content-Type: application/json' \
      --data "{\"model\": \"$MODEL\", \"prompt\": \"$(seq -s ' ' 200)\", \"max_tokens\": 8}")
    echo "The $turn request:"
    kvtier explain --socket "$SOCKET" "$(grep -o '"id":"[^"]*' <<<"$reply" | cut -d '"' -f 4)"
  done
  kvtier status --socket "$SOCKET"
}
