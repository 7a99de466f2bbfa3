"""Which dtypes each argument may have."""

from __future__ import annotations

import functools
from typing import Any

from tileattn import _core
from tileattn._arguments import refusal

LOGITS = tuple(option.name for option in _core.OPTIONS if option.elements == "logits")

_DTYPES = {dtype.framework_name: dtype for dtype in _core.DType}
_FLOATS = ("float16", "bfloat16", "float32")

# The dtypes that an argument may have, and how a refusal says so.
_LIKE_Q = (_FLOATS, "float16, bfloat16 or, on the CPU, float32")
_OF_ELEMENTS = {
    "logits": (_FLOATS, "a float dtype"),
    "indices": (("int32", "int64"), "int32 or int64"),
    "booleans": (("bool",), "bool"),
    "int64": (("int64",), "int64"),
}
_ACCEPTED = {
    **{option.name: _OF_ELEMENTS[option.elements] for option in _core.OPTIONS if option.elements},
    **dict.fromkeys(("rotary_cos", "rotary_sin"), (_FLOATS, "float32 or that of the cache")),
    **dict.fromkeys(("lse", "d_lse"), (("float32",), "float32")),
    "saved": (("float32", "int32"), "float32 or int32"),
}


def dtype_named(name: str, dtype_name: str) -> _core.DType:
    """The element type that the frameworks call `dtype_name`, or a refusal of `name`."""
    dtypes, accepted = _ACCEPTED.get(name, _LIKE_Q)
    if dtype_name not in dtypes:
        text = f" has dtype {dtype_name}, but it must be {accepted}{_advice(name, dtype_name)}"
        raise refusal(TypeError, name, text)
    return _DTYPES[dtype_name]


def _advice(name: str, dtype_name: str) -> str:
    if name == "mask":
        # As a bias, a tokenizer's mask of ones and zeros would hide nothing.
        return "; pass mask != 0" if "int" in dtype_name else "; pass an additive mask as bias"
    return "; pass a boolean mask as mask" if (name, dtype_name) == ("bias", "bool") else ""


@functools.cache
def name_of(dtype: Any) -> str:
    # NumPy takes microseconds to spell a name.
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
