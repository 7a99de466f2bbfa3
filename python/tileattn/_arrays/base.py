"""What the library needs from an array framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, Protocol, TypeVar

from tileattn import _core
from tileattn._arrays.dtypes import FP8, dtype_named, name_of


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Array = TypeVar("Array", bound=Shaped)

SEED_LIMIT = 2**62


class Framework(ABC, Generic[Array]):
    """New arrays and copies are made on the device of their model, in stream order."""

    name: str
    array_type: type[Array]
    exchange: _core.Exchange | None = None  # a way to the arrays that runs no Python

    @abstractmethod
    def view(self, name: str, array: Array) -> _core.View:
        """Describes the array's memory, or refuses the argument `name`."""

    def dtype_name(self, array: Any) -> str:
        return name_of(array.dtype)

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
        """A contiguous array, float32 if `fp32` and else of the `result_dtype` of `like`."""

    @abstractmethod
    def empty_booleans(self, like: Array, shape: tuple[int, ...]) -> Array:
        """A contiguous array."""

    @abstractmethod
    def converted(self, array: Array, dtype_name: str) -> Array:
        """A plain copy with that dtype."""

    @abstractmethod
    def padded_copy(self, array: Array, width: int) -> Array:
        """A contiguous copy whose last axis is filled up to `width` with zeros."""

    @abstractmethod
    def broadcast_copy(self, array: Array, *, fp32: bool) -> Array:
        """A plain copy, converted if `fp32`, in which axes of stride 0 keep that stride."""

    @abstractmethod
    def copy_unpadded(self, destination: Array, source: Array) -> None:
        """Copies as much of the last axis as `destination` has room for."""


def without_repeats(array: Any, strides: tuple[int, ...]) -> Any:
    """A view in which each axis of stride 0 is cut to one element."""
    return array[(*(slice(None if stride else 1) for stride in strides), ...)]


def ndarray_view(name: str, array: Any, address: int, gpu: int | None) -> _core.View:
    """The view of an array with NumPy's attributes, whose strides count bytes."""
    dtype = dtype_named(name, name_of(array.dtype))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return _core.View(name, address, dtype, array.shape, strides, gpu)


def ndarray_result_dtype(like: Any, fp32: bool) -> Any:
    """For `Framework.empty`. NumPy knows bfloat16 by name once ml_dtypes has made an FP8 array."""
    if fp32:
        return "float32"
    return "bfloat16" if name_of(like.dtype) == FP8 else like.dtype.type


def within_fp32(array: Any, library: Any) -> Any:
    """Keeps finite numbers finite in float32. A row of -inf sees nothing, unlike a finite one."""
    if array.itemsize <= 4:
        return array
    largest = library.finfo(library.float32).max
    return library.where(library.isinf(array), array, array.clip(-largest, largest))
