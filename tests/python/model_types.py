"""Builds a small random model of any type from its default config."""

from models import VOCABULARY, WINDOW, torch, transformers
from transformers.models.auto import modeling_auto

# A type's last entry decides its class.
CLASS_NAMES = {
    **modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
MOST_PARAMETERS = 30_000_000

# What each field becomes, in any config that has it.
SIZES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size entity_vocab_size
        encoder_hash_byte_group_vocab mamba_d_ssm""",
    64: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim d_latents
        word_embed_proj_dim lru_width hidden_size_global""",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff
        n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim dff d_inner ffn_hidden_size
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank index_head_dim mamba_d_head""",
    16: """head_dim d_head d_kv v_head_dim global_head_dim swa_head_dim swa_v_head_dim kv_channels
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size indexer_head_dim""",
    WINDOW: """sliding_window sliding_window_size attention_chunk_size local_attention window_size
        attention_window_size index_topk indexer_budget""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts index_n_heads linear_num_value_heads linear_num_heads
        mamba_n_heads indexer_n_heads indexer_compress_ratio index_block_size""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k
        top_k_experts num_experts_per_token linear_num_key_heads o_groups index_num_heads
        index_topk_blocks""",
    1: "n_group topk_group n_groups num_expert_group indexer_kv_heads",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"}
DEPTHS |= {"encoder_layers", "decoder_layers"}


def sized(*names):
    return {name: SIZE_OF[name] for name in names}


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
# Where the defaults are incomplete, or would leave out the layers of interest.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_v2": sized("num_experts_per_tok"),
    "deepseek_v4": layers("heavily_compressed_attention", "compressed_sparse_attention"),
    "dory": layers(*["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"])
    | {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots3_note_text": sized("head_dim"),
    "dots1": sized("n_routed_experts", "num_experts_per_tok") | {"n_shared_experts": 1},
    "esm": sized("vocab_size") | {"pad_token_id": 1, "mask_token_id": 2},
    "gemma3_text": layers("sliding_attention", "full_attention"),
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": layers("linear_attention", "full_attention"),
    "hunyuan_v1_dense": sized("head_dim"),
    "hunyuan_v1_moe": sized("head_dim"),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 5, "index_layers": [4], "index_compression": 4},
    "lfm2_moe": layers("conv", "full_attention"),
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": sized("head_dim"),
    "minimax_m3_vl_text": layers("full_attention", "minimax_m3_sparse") | {"index_n_heads": 2},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron": sized("num_key_value_heads"),
    "perceiver": {"num_self_attends_per_block": 2},
    "qwen4_exp_text": sized(*(name for name in SIZE_OF if name.startswith("indexer_"))),
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "t5gemma": {"is_encoder_decoder": False},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """The settings for a small version of it, with at least one layer of each type."""
    defaults, settings = config.to_dict(), {}
    depth = getattr(config, "num_hidden_layers", None)
    per_layer = {k: v for k, v in defaults.items() if isinstance(v, list) and len(v) == depth}
    depth = max([2, *(v.index(x) + 1 for k, v in per_layer.items() if "type" in k for x in v)])
    for name, value in defaults.items():
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            settings[name] = {"model_type": part.model_type, **shrunk(part)}
        elif name in per_layer:
            settings[name] = value[:depth]
        elif name == "per_layer_config":
            settings[name] = {int(i): small(x) for i, x in value.items() if int(i) < depth}
        elif name in DEPTHS and type(value) is int:
            settings[name] = min(value, depth)
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            settings[name] = min(value, 2)
        elif name in SIZE_OF and value and type(value) is int:
            settings[name] = SIZE_OF[name]
    heads = defaults.get("num_attention_heads")
    if heads and ("kv_lora_rank" in defaults or defaults.get("num_key_value_heads") == heads):
        settings["num_key_value_heads"] = SIZE_OF["num_attention_heads"]
    if "qk_rope_head_dim" in defaults and config.model_type != "deepseek_v4":
        settings.pop("head_dim", None)
    return settings | SETTINGS.get(config.model_type, {})


def small(fields):
    sizes = SIZE_OF | {"num_key_value_heads": 4}
    return {name: value and sizes.get(name, value) for name, value in fields.items()}


def small_model(model_type, implementation):
    """In float32 on the CPU. No weight is zero, and the scores are far from uniform."""
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    config = model_class.config_class(**shrunk(model_class.config_class()))
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    with torch.device("meta"):
        count = model_class._from_config(config, **options).num_parameters()
    assert count <= MOST_PARAMETERS, f"{count} parameters are left"
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()
