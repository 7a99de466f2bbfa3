"""The module in which FlashAttention-3 has its functions."""

from tileattn.flash_attn_3._attention import (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)
from tileattn.flash_attn_3._combine import flash_attn_combine
from tileattn.flash_attn_3._kvcache import flash_attn_with_kvcache, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
