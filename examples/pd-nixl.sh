#!/usr/bin/env bash
# Prefill and decode with NIXL for the hand-off and kvtier for reuse. Usage: pd-nixl.sh [MODEL]
source "$(dirname "$0")/pd-common.sh"

nixl() {
  echo '{"kv_connector": "NixlConnector", "kv_role": "'"$1"'", "engine_id": "'"$2"'",
         "kv_buffer_device": "'"$BUFFER"'"}'
}

# The first of these starts the server, and the second joins it.
CUDA_VISIBLE_DEVICES=0 VLLM_NIXL_SIDE_CHANNEL_PORT=5600 start prefiller \
  kvtier run --ram 2GB --socket "$SOCKET" -- \
  "${ENGINE[@]}" --port "$PREFILL_PORT" --kv-transfer-config "$(nixl kv_producer prefiller)"
CUDA_VISIBLE_DEVICES=1 VLLM_NIXL_SIDE_CHANNEL_PORT=5601 start decoder \
  kvtier run --ram 2GB --socket "$SOCKET" -- \
  "${ENGINE[@]}" --port "$DECODE_PORT" --kv-transfer-config "$(nixl kv_consumer decoder)"
route_and_ask
