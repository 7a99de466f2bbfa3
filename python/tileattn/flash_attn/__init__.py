"""The functions of flash-attn 2, with its names, signatures and defaults, on tileattn's kernels."""

from tileattn import _optional

_optional.require(__name__, "torch")

from tileattn.flash_attn import bert_padding as bert_padding
from tileattn.flash_attn import flash_attn_interface as flash_attn_interface
from tileattn.flash_attn import layers as layers
from tileattn.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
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
