#!/usr/bin/env bash
# Prefill and decode on two engines that hand KV over through kvtier. Usage: pd-alone.sh [MODEL]
source "$(dirname "$0")/pd-common.sh"

connector() {
  echo '{"kv_connector": "KVTierConnector", "kv_role": "'"$1"'", "engine_id": "'"$2"'",
         "kv_connector_extra_config": {"socket": "'"$SOCKET"'"}}'
}

start kvtier kvtier serve --ram 2GB --socket "$SOCKET"
CUDA_VISIBLE_DEVICES=0 start prefiller \
  "${ENGINE[@]}" --port "$PREFILL_PORT" --kv-transfer-config "$(connector kv_producer prefiller)"
CUDA_VISIBLE_DEVICES=1 start decoder \
  "${ENGINE[@]}" --port "$DECODE_PORT" --kv-transfer-config "$(connector kv_consumer decoder)"
route_and_ask
