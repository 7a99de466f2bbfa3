"""The functions of FlashAttention-3, with its names, signatures and defaults."""

from tileattn import _optional

_optional.require(__name__, "torch")

from tileattn.flash_attn_3 import flash_attn_interface as flash_attn_interface
from tileattn.flash_attn_3.flash_attn_interface import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
