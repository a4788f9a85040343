#!/usr/bin/env bash
# DeepSeek V4-Flash on four GPUs: a prefiller and a decoder at TP=2, with FP8 KV and DSpark's
# drafts. NIXL hands over, and kvtier reuses. Usage: pd-deepseek-v4.sh [MODEL]
# This has not run on GPUs. tests/vllm/test_deepseek_v4.py runs the set-up with a fake model.
set -euo pipefail
MODEL=${1:-deepseek-ai/DeepSeek-V4-Flash}  # vLLM takes DSpark's weights from this checkpoint too
SOCKET=${SOCKET:-/tmp/kvtier.sock}
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

# engine GPUS PORT NIXL_PORT ROLE. The first starts kvtier's server, and the second joins it.
# Both need the same draft, or neither NIXL nor kvtier lets them share KV.
engine() {
  CUDA_VISIBLE_DEVICES=$1 VLLM_NIXL_SIDE_CHANNEL_PORT=$3 \
    kvtier run --ram "${RAM:-100GB}" --socket "$SOCKET" -- \
    vllm serve "$MODEL" --host 127.0.0.1 --port "$2" --enable-prompt-tokens-details \
    --tensor-parallel-size 2 --kv-cache-dtype fp8 --block-size 256 \
    --speculative-config '{"method": "dspark", "num_speculative_tokens": 5}' \
    --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "'"$4"'"}' &
  ENGINES+=($!)
}
engine 0,1 8100 5600 kv_producer
engine 2,3 8200 5601 kv_consumer

for port in 8100 8200; do
  until curl --silent --fail --noproxy '*' "http://127.0.0.1:$port/health" >/dev/null; do
    for pid in "${ENGINES[@]}"; do
      kill -0 "$pid" 2>/dev/null || { echo "An engine has ended" >&2; exit 1; }
    done
    sleep 5
  done
done
vllm-router --host 127.0.0.1 --port 8000 --prometheus-host 127.0.0.1 --policy round_robin \
  --vllm-pd-disaggregation --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200
