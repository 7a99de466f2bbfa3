"""Which dtypes each argument may have."""

from __future__ import annotations

import functools
from typing import Any

from tileattn import _core
from tileattn._arguments import refusal

LOGITS = tuple(option.name for option in _core.OPTIONS if option.elements == "logits")

# What a refusal calls the arrays of each option that is a function.
CAPTURED = {
    option.name: f"an array that {option.name} captures"
    for option in _core.OPTIONS
    if option.kind == "function"
}

FP8 = _core.DType.e4m3.framework_name

_DTYPES = {dtype.framework_name: dtype for dtype in _core.DType}
_FLOATS = ("float16", "bfloat16", "float32")
_OF_FUNCTIONS = (*_FLOATS, "bool", "int32", "int64")

# The dtypes that an argument may have, and how a refusal says so.
_LIKE_Q = (_FLOATS, "float16, bfloat16 or, on the CPU, float32")
_INPUT = ((*_FLOATS, FP8), f"float16, bfloat16, {FP8} or, on the CPU, float32")
_INPUTS = ("q", "k", "v", "k_cache", "v_cache")
_OF_ELEMENTS = {
    "logits": (_FLOATS, "a float dtype"),
    "indices": (("int32", "int64"), "int32 or int64"),
    "booleans": (("bool",), "bool"),
    "int64": (("int64",), "int64"),
    "fp32": (("float32",), "float32"),
}
_ACCEPTED = {
    **dict.fromkeys(_INPUTS, _INPUT),
    **{option.name: _OF_ELEMENTS[option.elements] for option in _core.OPTIONS if option.elements},
    **dict.fromkeys(("rotary_cos", "rotary_sin"), (_FLOATS, "float32 or that of k")),
    **dict.fromkeys(("lse", "d_lse"), (("float32",), "float32")),
    **dict.fromkeys(("cos", "sin"), (_FLOATS, "float32 or that of x")),
    **dict.fromkeys(("slots", "positions"), _OF_ELEMENTS["indices"]),
    **dict.fromkeys(("keep", "full"), _OF_ELEMENTS["booleans"]),
    **dict.fromkeys(CAPTURED.values(), (_OF_FUNCTIONS, "a real dtype")),
    "saved": (("float32", "int32"), "float32 or int32"),
}


def dtype_named(name: str, dtype_name: str) -> _core.DType:
    """The element type that the frameworks call `dtype_name`, or a refusal of `name`."""
    dtypes, accepted = _ACCEPTED.get(name, _LIKE_Q)
    if dtype_name not in dtypes:
        text = f" has dtype {dtype_name}, but it must be {accepted}{_advice(name, dtype_name)}"
        raise refusal(TypeError, name, text)
    return _DTYPES[dtype_name]


def is_capturable(dtype_name: str) -> bool:
    """Whether a mask or score function can read such an array as it is."""
    return dtype_name in _OF_FUNCTIONS


def result_dtype(dtype_name: str) -> str:
    """The dtype of a result that is made like an array of this one."""
    return "bfloat16" if dtype_name == FP8 else dtype_name


def _advice(name: str, dtype_name: str) -> str:
    if name in _INPUTS and dtype_name in ("uint8", "int8"):
        return f"; if its bytes are FP8 numbers, use .view() to give it the dtype {FP8}"
    if name in _INPUTS and dtype_name.startswith("float8"):
        return "; no other FP8 format is read"
    if name == "mask":
        # As a bias, a tokenizer's mask of ones and zeros would hide nothing.
        return "; pass mask != 0" if "int" in dtype_name else "; pass an additive mask as bias"
    return "; pass a boolean mask as mask" if (name, dtype_name) == ("bias", "bool") else ""


@functools.cache
def name_of(dtype: Any) -> str:
    # NumPy takes microseconds to spell a name.
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
