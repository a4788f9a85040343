"""Every name of another cache that kvtier knows. docs/migration.md is checked against this.

They are those of LMCache 0.3 to 0.5, of vLLM 0.32 to 0.35 and of SGLang 1.0, in lower case and with
_ for -.
"""

from kvtier.settings.foreign.rules import Becomes, Holds, NoEffect, Refused, Table

_TUNING = NoEffect("it tunes a part that kvtier does not have")
_POOL = NoEffect("kvtier allocates its pool at start, and places it by itself")
_LOOKUP = NoEffect("kvtier always looks up and prefetches when a request arrives")
_KEYS = NoEffect("kvtier makes its own keys and chunks")
_EVICTS = NoEffect("kvtier evicts only to make room, by `eviction_policy`")
_TIMEOUT = NoEffect("`timeout` bounds every wait")
_REPORTS = NoEffect("kvtier has its own metrics and log, and `record` writes a trace")
_EVENTS = NoEffect("routers learn what a node holds from vLLM's `--kv-events-config`")
_ANSWERS = NoEffect("kvtier stores every whole chunk, of prompts and of answers")
_WEIGHS = NoEffect("kvtier loads only where that beats recomputing")
_WRITES = NoEffect("every chunk goes to disk, unless `disk_write_budget` is set")
_OF_REFUSED = NoEffect("it belongs to a feature that kvtier lacks")

NO_STORE = Refused("use Mooncake, Valkey, Redis, S3 or a shared directory as `remote`", "remote")
_NO_GDS = Refused("kvtier reads files through RAM: name a directory as `disk`", "disk")
_NO_P2P = Refused("nodes share through a store: name one as `remote`", "remote")
_NO_BLEND = Refused("kvtier reuses only prefixes: drop it")
_NO_PLUGINS = Refused("kvtier loads no plugins: drop it, and use `disk` or `remote`")
_NO_DEVICE = Refused("kvtier's pool is ordinary memory: size it with `ram`", "ram")
_ONE_WAY = Refused("kvtier reads and writes every tier: drop it", harmless="readwrite")
_S3_KEYS = Refused("put S3's keys in `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and drop it")

# How the names of connectors begin that would be a second cache beside ours.
OTHER_CONNECTORS = ("LMCache", "OffloadingConnector", "SimpleCPUOffload", "DynamoConnector")

POLICIES = Table(
    "Eviction policies",
    {
        "lru isolatedlru": Becomes("eviction_policy", value="lru"),
        "arc lfu fifo mru noop": NoEffect("kvtier's own policy, `reuse`, decides what is evicted"),
    },
)

SCHEMES = Table(
    "Schemes of LMCache's remote URL",
    {
        "redis rediss valkey resp redis_cluster": Becomes("remote", value="redis://"),
        "mooncakestore mooncake": Becomes("remote", value="mooncake://"),
        "s3": Becomes("remote", value="s3://"),
        "fs": Becomes("remote", value="file://"),
        "lm redis_sentinel unix infinistore hf3fs eic azure bigtable sagemaker_hyperpod "
        "external plugin audit blackhole mock": NO_STORE,
    },
)

TIER_TYPES = Table(
    "Types of tier",
    {
        "dram": Becomes("ram"),
        "fs fs_native": Becomes("disk"),
        "resp valkey": Becomes("remote", value="redis://"),
        "mooncake_store": Becomes("remote", value="mooncake://"),
        "s3 obj": Becomes("remote", value="s3://"),
        "gds nixl_* raw_block": _NO_GDS,
        "devdax dax": _NO_DEVICE,
        "p2p kvcr": _NO_P2P,
        "aerospike bigtable hf3fs hfbucket sagemaker_hyperpod": NO_STORE,
        "plugin native_plugin mock fault_inject example": _NO_PLUGINS,
    },
)

SERDES = Table(
    "Keys of a tier's `serde`",
    {
        "type": Refused("kvtier neither compresses nor encrypts: drop it, and encrypt the device"),
        "*": _OF_REFUSED,
    },
)

OBJECT_STORE = Table(
    "Keys of a tier's `store_config`",
    {
        "bucket": Becomes("remote.bucket"),
        "endpoint_override": Becomes("remote.endpoint"),
        "scheme": Becomes("remote.transport"),
        "region": Becomes("remote.region"),
        "access_key secret_key session_token": _S3_KEYS,
        "ca_bundle": Refused("add the authority to those that the system trusts, and drop it"),
        "backend_params": _TUNING,
    },
)

STORE_KEYS = Table(
    "Keys of a tier, and of LMCache's `extra_config`",
    {
        "size_gb": Becomes("ram", "GiB"),
        "base_path root_dir": Becomes("disk"),
        "max_capacity_gb": Becomes("disk_size", "GiB"),
        "use_odirect": Becomes("disk_direct"),
        "shared locality": Becomes("disk.sharing"),
        "host startup_nodes master_server_addr* mooncake_master_server_addr*": Becomes(
            "remote.address"
        ),
        "port": Becomes("remote.port"),
        "username valkey_username": Becomes("remote.user"),
        "password valkey_password": Becomes("remote.password"),
        "database_id valkey_database": Becomes("remote.database"),
        "tls_enable": Becomes("remote.tls"),
        "disable_tls": Becomes("remote.tls", "opposite"),
        "key_prefix prefix": Becomes("remote.prefix"),
        "ttl_seconds valkey_ttl_sec": Becomes("remote_ttl"),
        "s3_endpoint": Becomes("remote.address"),
        "s3_region": Becomes("remote.region"),
        "protocol mooncake_protocol": Becomes("remote.protocol"),
        "device_name rdma_devices mooncake_device_name mooncake_rdma_devices": Becomes(
            "remote.device"
        ),
        "local_hostname mooncake_local_hostname": Becomes("remote.node"),
        "global_segment_size mooncake_global_segment_size": Becomes("remote_lend", "bytes", "rank"),
        "store_config": Holds("keys", OBJECT_STORE),
        "serde": Holds("keys", SERDES),
        "aws_access_key_id aws_secret_access_key": _S3_KEYS,
        "s3_enable_s3express": Refused("use an ordinary bucket"),
        "enable_nixl_storage": _NO_GDS,
        "module_path": _NO_PLUGINS,
        "access_mode": _ONE_WAY,
        "cluster_mode valkey_mode": NoEffect("kvtier detects a cluster"),
        "valkey_enable_ttl": NoEffect("entries always expire, after `remote_ttl`"),
        "save_only_first_rank first_rank_max_local_cpu_size remote_enable_mla_*": NoEffect(
            "kvtier stores MLA's KV once by itself, and `ram` is for the node"
        ),
        "eviction persist_enabled": _EVICTS,
        "*_timeout *_timeout_ms": _TIMEOUT,
        "enable_kv_events": _EVENTS,
        "use_lazy init_size_gb align_bytes shm_name use_hugepages mlock gpu_to_numa_mapping "
        "local_cpu.*": _POOL,
        "*": _TUNING,
    },
)

LMCACHE_SERVER = Table(
    "Flags of `lmcache server`",
    {
        "host": Becomes("socket.host"),
        "port": Becomes("socket.port"),
        "l1_size_gb": Becomes("ram", "GiB"),
        "l1_manager l2_adapter": Holds("tiers", STORE_KEYS),
        "eviction_policy": Holds("a choice", POLICIES),
        "chunk_size": Becomes("chunk_size"),
        "instance_id": Becomes("instance_id"),
        "http_host": Becomes("http_host"),
        "http_port prometheus_port": Becomes("http_port"),
        "api_key_file http_api_key_file": Becomes("http_token", "file"),
        "engine_type": _NO_BLEND._replace(harmless="default"),
        "gds_l1_path": _NO_GDS,
        "l1_devdax_path": _NO_DEVICE,
        "p2p_advertise_url": _NO_P2P,
        "server_module": _NO_PLUGINS,
        "p2p_* gds_l1_* l1_devdax_* enable_segmented_prefix enable_dedup_content "
        "enable_blend_reorder runtime_plugin_* script_allowed_imports "
        "run_script_api_enabled": _OF_REFUSED,
        "l1_use_lazy l1_init_size_gb l1_align_bytes l1_use_hugepages l1_mlock shm_name": _POOL,
        "transport supported_transfer_mode isolated_ipc grpc_*": NoEffect(
            "engines reach kvtier through a Unix socket, and copy for themselves"
        ),
        "max_workers max_gpu_workers max_cpu_workers periodic_notifier_interval_ms": _TUNING,
        "hash_algorithm null_block_id separate_object_groups": _KEYS,
        "eviction_trigger_watermark eviction_ratio": _EVICTS,
        "l1_write_ttl_seconds l1_read_ttl_seconds session_ttl_seconds worker_*_seconds": _TIMEOUT,
        "l2_store_policy": _WRITES,
        "l2_prefetch_*": _LOOKUP,
        "kv_load_policy": _WEIGHS,
        "coordinator_* kv_event_log_size": _EVENTS,
        "disable_observability disable_metrics disable_grpc_metrics disable_logging "
        "disable_prometheus prometheus_log_interval enable_tracing enable_token_trace "
        "otlp_endpoint event_bus_queue_size metrics_sample_rate lookup_hash_log_* "
        "enable_gc_monitor gc_monitor_* enable_extra_logging extra_logging_interval trace_level "
        "trace_output": _REPORTS,
    },
)

LMCACHE_CLIENT = Table(
    "Keys of `LMCacheMPConnector`",
    {
        "lmcache.mp.host": Becomes("socket.host"),
        "lmcache.mp.port": Becomes("socket.port"),
        "lmcache.mp.l1_size_gb": Becomes("ram", "GiB"),
        "lmcache.mp.server_urls": Becomes("socket.address"),
        "lmcache.mp.autostart": Becomes("autostart"),
        "lmcache.mp.autostart.wait_timeout": Becomes("start_timeout"),
        "lmcache.mp.autostart.server_args": Holds("flags", LMCACHE_SERVER),
        "lmcache.mp.mq_timeout lmcache.mp.heartbeat_interval": _TIMEOUT,
        "lmcache.mp.eager_prefetch lmcache.mp.nonblocking_lookup_status": _LOOKUP,
        "lmcache.mp.save_decode_cache": _ANSWERS,
        "lmcache.mp.*": _TUNING,
    },
)

LMCACHE = Table(
    "LMCache's YAML keys and variables",
    {
        "chunk_size": Becomes("chunk_size"),
        "max_local_cpu_size": Becomes("ram", "GiB", "rank"),
        "local_disk": Becomes("disk", "list"),
        "max_local_disk_size": Becomes("disk_size", "GiB", "rank"),
        "remote_url": Becomes("remote"),
        "cache_policy": Holds("a choice", POLICIES),
        "extra_config": Holds("keys", STORE_KEYS),
        "lmcache_instance_id": Becomes("instance_id"),
        "mp_host": Becomes("socket.host"),
        "mp_port": Becomes("socket.port"),
        "api_key http_api_key": Becomes("http_token"),
        "api_key_file http_api_key_file": Becomes("http_token", "file"),
        "resp_host": Becomes("remote.address"),
        "resp_port": Becomes("remote.port"),
        "resp_username": Becomes("remote.user"),
        "resp_password": Becomes("remote.password"),
        "enable_pd enable_xpyd enable_nixl": Refused(
            "drop it, and see docs/prefill-decode.md for kvtier's own hand-off and for NIXL"
        ),
        "enable_p2p": _NO_P2P,
        "enable_blending": _NO_BLEND,
        "gds_path weka_path": _NO_GDS,
        "maru_path": _NO_DEVICE,
        "storage_plugins remote_storage_plugins external_backends": _NO_PLUGINS,
        "remote_config_url": Refused("kvtier fetches no settings: put them in the file"),
        "enable_hidden_state_cache": Refused("kvtier stores only KV: drop it"),
        "force_skip_save": Refused("drop it: requests opt out one by one (docs/tenants.md)"),
        "local_cpu store_location retrieve_locations": NoEffect(
            "RAM is always a tier, above all others"
        ),
        "reserve_local_cpu_size local_cpu_use_hugepages numa_mode enable_lazy_memory_allocator "
        "lazy_memory_*": _POOL,
        "local_disk_path_sharding": NoEffect("`disk_placement` spreads chunks over the disks"),
        "remote_serde": NoEffect("kvtier stores KV as it is, with no compression"),
        "save_decode_cache save_unfull_chunk priority_limit": _ANSWERS,
        "pre_caching_hash_algorithm": _KEYS,
        "enable_async_loading external_lookup_client lookup_server_worker_ids "
        "enable_scheduler_bypass_lookup": _LOOKUP,
        "min_retrieve_tokens hit_miss_ratio": _WEIGHS,
        "blocking_timeout_secs lookup_timeout_ms mq_timeout pin_*_sec": _TIMEOUT,
        "enable_kv_events enable_controller controller_* coordinator_* lmcache_worker_*": _EVENTS,
        "internal_api_server_*": NoEffect("kvtier has its own HTTP routes, at `http_port`"),
        "enable_chunk_statistics chunk_statistics_* log_level disable_banner track_usage "
        "usage_track_* request_telemetry_* audit_*": _REPORTS,
        "use_layerwise use_gpu_connector_v3 use_experimental py_enable_gc mp_transfer_mode "
        "device_backend gpu_staging_buffer_bytes offload_rpc_port": _TUNING,
        "blend_* p2p_* pd_* nixl_* transfer_channel gds_* use_gds cufile_buffer_size maru_* "
        "*hidden_state* *plugin_locations script_allowed_imports run_script_api_enabled "
        "app_id": _OF_REFUSED,
    },
)

OFFLOADING_BACKENDS = Table(
    "Values of `--kv-offloading-backend`",
    {
        "lmcache": Becomes("socket.host", value="localhost"),
        "native": NoEffect("kvtier takes the place of vLLM's offloading"),
    },
)

VLLM_FLAGS = Table(
    "vLLM's flags",
    {
        "kv_offloading_size": Becomes("ram", "GiB", "engine"),
        "kv_offloading_backend": Holds("a choice", OFFLOADING_BACKENDS),
    },
)

VLLM_KEYS = Table(
    "Keys of vLLM's offloading connectors",
    {
        "cpu_bytes_to_use": Becomes("ram", "bytes", "engine"),
        "cpu_bytes_to_use_per_rank": Becomes("ram", "bytes", "rank"),
        "secondary_tiers": Holds("tiers", STORE_KEYS),
        "root_dir disk_path": Becomes("disk"),
        "disk_capacity_bytes": Becomes("disk_size", "bytes", "rank"),
        "kv_offload_backend": Becomes("disk.backend"),
        "use_page_cache": Becomes("disk_direct", "opposite"),
        "eviction_policy": Holds("a choice", POLICIES),
        "num_cpu_blocks": Refused("give the size in bytes, as `ram`", "ram"),
        "spec_module_path cache_policy_module_path fs_backend_module_path": _NO_PLUGINS,
        "access_mode": _ONE_WAY,
        "spec_name fs_backend use_native": NoEffect(
            "kvtier has the tiers that the other keys describe"
        ),
        "block_size blocks_per_chunk canonical_layout": NoEffect("`chunk_size` sizes the chunks"),
        "offload_prompt_only discard_partial_chunks skip_last_n_tokens": _ANSWERS,
        "store_threshold max_tracker_size lazy_offload": _WRITES,
        "self_describing_kv_events": _EVENTS,
        "async_init async_init_pin_pace cpu_hugepage_block_size": _POOL,
        "backpressure disk_buffer_slots fs_index_size gds_max_io_threads sync_load_budget_bytes "
        "tier_poll_interval_s enable_telemetry lmcache_rpc_port": _TUNING,
    },
)

KVBM = Table(
    "Variables of Dynamo KVBM",
    {
        "cpu_cache_gb": Becomes("ram", "GB"),
        "disk_cache_gb": Becomes("disk_size", "GB"),
        "disk_cache_dir": Becomes("disk"),
        "disk_disable_o_direct": Becomes("disk_direct", "opposite"),
        "leader_worker_init_timeout_secs": Becomes("start_timeout"),
        "metrics_port": Becomes("http_port"),
        "metrics": NoEffect("metrics are always served"),
        "disable_disk_offload_filter": _WRITES,
    },
)

SGLANG_FLAGS = Table(
    "SGLang's flags",
    {
        "enable_hierarchical_cache hicache_*": Refused(
            "kvtier takes the place of that cache, with `ram`, `disk` and `remote`"
        ),
        "enable_lmcache lmcache_*": Refused(
            "kvtier takes the place of that cache, and reads the file in `LMCACHE_CONFIG_FILE`"
        ),
        "enable_flexkv flexkv_* radix_cache_backend": Refused(
            "kvtier takes the place of that cache"
        ),
    },
)
