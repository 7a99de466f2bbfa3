"""Which dtypes each argument may have."""

from __future__ import annotations

import functools
from typing import Any

from tileattn import _core

LOGITS = ("alibi_slopes", "sinks", "bias")

_FLOATS = {"float16": _core.DType.fp16, "bfloat16": _core.DType.bf16, "float32": _core.DType.fp32}
_INDICES = {"int32": _core.DType.int32, "int64": _core.DType.int64}
_INDEX_ARGUMENTS = (
    "q_offset", "key_range", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k",
    "page_table",
)  # fmt: skip

# The dtypes that an argument may have, and how a refusal says so.
_LIKE_Q = (_FLOATS, "float16, bfloat16 or, on the CPU, float32")
_ACCEPTED = {
    **dict.fromkeys(LOGITS, (_FLOATS, "a float dtype")),
    **dict.fromkeys(_INDEX_ARGUMENTS, (_INDICES, "int32 or int64")),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), (_FLOATS, "float32 or that of the cache")),
    **dict.fromkeys(("lse", "d_lse"), ({"float32": _core.DType.fp32}, "float32")),
    "saved": ({"float32": _core.DType.fp32, "int32": _core.DType.int32}, "float32 or int32"),
    "seed": ({"int64": _core.DType.int64}, "int64"),
    "mask": ({"bool": _core.DType.boolean}, "bool"),
}


def dtype_named(name: str, dtype_name: str) -> _core.DType:
    """The element type that the frameworks call `dtype_name`, or a refusal of `name`."""
    dtypes, accepted = _ACCEPTED.get(name, _LIKE_Q)
    if dtype_name not in dtypes:
        advice = _advice(name, dtype_name)
        raise TypeError(f"{name} has dtype {dtype_name}, but it must be {accepted}{advice}")
    return dtypes[dtype_name]


def _advice(name: str, dtype_name: str) -> str:
    if name == "mask":
        # As a bias, a tokenizer's mask of ones and zeros would hide nothing.
        return "; pass mask != 0" if "int" in dtype_name else "; pass an additive mask as bias"
    return "; pass a boolean mask as mask" if (name, dtype_name) == ("bias", "bool") else ""


@functools.cache
def name_of(dtype: Any) -> str:
    # NumPy takes microseconds to spell a name.
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
