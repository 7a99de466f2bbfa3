"""The other path by which flash-attn's functions are imported."""

from tileattn.flash_attn._dense import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
)
from tileattn.flash_attn._kvcache import flash_attn_with_kvcache
from tileattn.flash_attn._passes import _flash_attn_backward as _flash_attn_backward
from tileattn.flash_attn._passes import _flash_attn_forward as _flash_attn_forward
from tileattn.flash_attn._passes import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from tileattn.flash_attn._passes import _flash_attn_varlen_forward as _flash_attn_varlen_forward
from tileattn.flash_attn._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
