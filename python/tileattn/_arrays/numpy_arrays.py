"""NumPy arrays, with bfloat16 and FP8 from ml_dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileattn import _core
from tileattn._arrays.base import (
    SEED_LIMIT,
    Framework,
    ndarray_result_dtype,
    ndarray_view,
    within_fp32,
    without_repeats,
)


class NumPy(Framework[NDArray[Any]]):
    name = "numpy.ndarray"
    array_type = np.ndarray

    def view(self, name: str, array: NDArray[Any]) -> _core.View:
        self.check_readable(name, array)
        return ndarray_view(name, array, array.ctypes.data, None)

    def check_readable(self, name: str, array: NDArray[Any]) -> None:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, but it must be a plain numpy.ndarray")

    def is_plain(self, array: NDArray[Any]) -> bool:
        # The strides of an unaligned array may not be whole elements.
        return array.dtype.isnative and array.flags.aligned

    def check_writable(self, name: str, array: NDArray[Any]) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only, but it must be writable")

    def draw_seed(self, like: object) -> NDArray[Any]:
        return np.random.randint(SEED_LIMIT, size=1, dtype=np.int64)

    def empty(
        self, like: NDArray[Any], shape: tuple[int, ...], *, fp32: bool = False
    ) -> NDArray[Any]:
        return np.empty(shape, ndarray_result_dtype(like, fp32))

    def empty_booleans(self, like: object, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.empty(shape, bool)

    def converted(self, array: NDArray[Any], dtype_name: str) -> NDArray[Any]:
        return array.astype(dtype_name)

    def padded_copy(self, array: NDArray[Any], width: int) -> NDArray[Any]:
        copy = np.zeros((*array.shape[:-1], width), array.dtype.type)
        copy[..., : array.shape[-1]] = array
        return copy

    def broadcast_copy(self, array: NDArray[Any], *, fp32: bool) -> NDArray[Any]:
        return np.broadcast_to(compact_copy(array, fp32=fp32), array.shape)

    def copy_unpadded(self, destination: NDArray[Any], source: NDArray[Any]) -> None:
        destination[...] = source[..., : destination.shape[-1]]


def compact_copy(array: NDArray[Any], *, fp32: bool) -> NDArray[Any]:
    """A contiguous copy that broadcasts to the array."""
    distinct: NDArray[Any] = without_repeats(array, array.strides)
    if fp32:
        distinct = within_fp32(distinct, np)
    return distinct.astype(np.float32 if fp32 else array.dtype.type, order="C")


FRAMEWORK = NumPy()
