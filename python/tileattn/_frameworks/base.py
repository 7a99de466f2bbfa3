"""What the library needs from an array framework."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any, Generic, Protocol, TypeVar

from tileattn import _core


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Array = TypeVar("Array", bound=Shaped)

LOGITS = ("alibi_slopes", "sinks", "bias")
SEED_LIMIT = 2**62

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
    "seed": ({"int64": _core.DType.int64}, "int64"),
    "mask": ({"bool": _core.DType.boolean}, "bool; pass an additive mask as bias"),
}


class Framework(ABC, Generic[Array]):
    """New arrays and copies are made on the device of their model, in stream order."""

    name: str
    array_type: type[Array]
    exchange: _core.Exchange | None = None  # a way to the arrays that runs no Python

    @abstractmethod
    def view(self, name: str, array: Array) -> _core.View:
        """Describes the array's memory, or refuses the argument `name`."""

    def dtype_name(self, array: Any) -> str:
        return _name_of(array.dtype)

    def check_readable(self, name: str, array: Array) -> None:
        """The refusals of `view` that no change of dtype would mend."""

    def is_plain(self, array: Array) -> bool:
        """Whether the view tells the whole truth. If not, the array has to be copied."""
        return True

    def check_writable(self, name: str, array: Array) -> None:
        """Refuses an array that the framework itself would not write to."""

    def note_write(self, array: Array) -> None:
        """Called after a kernel wrote to the array behind the framework's back."""

    def current_stream(self, array: Array) -> int:
        return 0

    def wants_determinism(self) -> bool:
        """What `deterministic=None` stands for."""
        return False

    @abstractmethod
    def draw_seed(self, like: Array) -> Array:
        """One int64 from the framework's global generator, without waiting for the device."""

    @abstractmethod
    def empty(self, like: Array, shape: tuple[int, ...], *, fp32: bool = False) -> Array:
        """A contiguous array, with the dtype of `like` unless `fp32`."""

    @abstractmethod
    def padded_copy(self, array: Array, width: int) -> Array:
        """A contiguous copy whose last axis is filled up to `width` with zeros."""

    @abstractmethod
    def broadcast_copy(self, array: Array, *, fp32: bool) -> Array:
        """A plain copy, converted if `fp32`, in which axes of stride 0 keep that stride."""

    @abstractmethod
    def copy_unpadded(self, destination: Array, source: Array) -> None:
        """Copies as much of the last axis as `destination` has room for."""


def dtype_named(name: str, dtype_name: str) -> _core.DType:
    """The element type that the frameworks call `dtype_name`, or a refusal of `name`."""
    dtypes, accepted = _ACCEPTED.get(name, _LIKE_Q)
    if dtype_name not in dtypes:
        raise TypeError(f"{name} has dtype {dtype_name}, but it must be {accepted}")
    return dtypes[dtype_name]


def without_repeats(array: Any, strides: tuple[int, ...]) -> Any:
    """A view in which each axis of stride 0 is cut to one element."""
    return array[(*(slice(None if stride else 1) for stride in strides), ...)]


def ndarray_view(name: str, array: Any, address: int, card: int | None) -> _core.View:
    """The view of an array with NumPy's attributes, whose strides count bytes."""
    dtype = dtype_named(name, _name_of(array.dtype))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return _core.View(name, address, dtype, array.shape, strides, card)


@functools.cache
def _name_of(dtype: Any) -> str:
    # NumPy takes microseconds to spell a name.
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
