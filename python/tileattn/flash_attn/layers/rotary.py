"""flash-attn's rotary embedding (RoPE). It runs on torch's own operations, in float32."""

from tileattn.flash_attn.layers._embedding import RotaryEmbedding
from tileattn.flash_attn.layers._functions import (
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    apply_rotary_emb_torch,
    rotate_half,
)

apply_rotary_emb_func = apply_rotary_emb

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]
