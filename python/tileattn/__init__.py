"""Exact attention, tile by tile, on NVIDIA GPUs and on the CPU.

Arrays are torch tensors, NumPy arrays or CuPy arrays, with the axes (batch, seq, heads, dim).
The modules ``torch``, ``flash_attn``, ``flash_attn_3``, ``transformers``, ``diffusers`` and
``distributed`` need PyTorch, and ``jax`` needs JAX. They load on first use.
"""

import typing as _typing

from tileattn import _core, _optional
from tileattn._core import Config
from tileattn._functions.blocks import BlockMask
from tileattn._functions.tracing import captured
from tileattn._ops import dispatch as _dispatch
from tileattn._ops.attention import append_kv, attention, attention_paged, attention_varlen
from tileattn._ops.block_mask import block_mask
from tileattn._ops.configs import configs
from tileattn._ops.merge import merge
from tileattn._ops.precompile import precompile, warm_up
from tileattn._ops.reserve_sms import reserve_sms
from tileattn._ops.rope import apply_rope
from tileattn._ops.tune import tune

__all__ = [
    "BlockMask",
    "Config",
    "append_kv",
    "apply_rope",
    "attention",
    "attention_paged",
    "attention_varlen",
    "block_mask",
    "captured",
    "configs",
    "merge",
    "precompile",
    "reserve_sms",
    "tune",
    "warm_up",
]
__version__: str = _core.version

if _typing.TYPE_CHECKING:  # a visible __getattr__ would make every misspelt name pass
    from tileattn import diffusers as diffusers
    from tileattn import distributed as distributed
    from tileattn import flash_attn as flash_attn
    from tileattn import flash_attn_3 as flash_attn_3
    from tileattn import jax as jax
    from tileattn import torch as torch
    from tileattn import transformers as transformers
else:
    __getattr__ = _optional.load_adapter

_optional.register_nvrtc_folders()
_dispatch.register_operators_if_torch_is_loaded()
