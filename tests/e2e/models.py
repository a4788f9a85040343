"""The settings that `tiny_model` needs for each family."""

GEMMA = {"kind": "gemma3_text", "sliding_window": 300, "query_pre_attn_scalar": 64}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
GPT_OSS = {"kind": "gpt_oss", "sliding_window": 128, "num_local_experts": 4}
GPT_OSS |= {"layer_types": ["sliding_attention", "full_attention"], "num_experts_per_tok": 2}
LLAMA4 = {"kind": "llama4_text", "attention_chunk_size": 512, "no_rope_layers": [1, 0]}
LLAMA4 |= {"intermediate_size_mlp": 128, "num_local_experts": 2, "moe_layers": []}
LLAMA4 |= {"interleave_moe_layer_step": 4}
DEEPSEEK = {"kind": "deepseek_v2", "kv_lora_rank": 512, "q_lora_rank": 64, "head_dim": None}
DEEPSEEK |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK |= {"first_k_dense_replace": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
QWEN = {"kind": "qwen3_next", "layer_types": ["linear_attention", "full_attention"]}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_experts": 4}
QWEN |= {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN |= {"shared_expert_intermediate_size": 64}
