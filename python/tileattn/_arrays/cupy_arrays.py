"""CuPy arrays. Copies move bits, since CuPy can view e4m3 but neither allocate nor copy it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import cupy

from tileattn import _core
from tileattn._arrays.base import (
    Framework,
    ndarray_result_dtype,
    ndarray_view,
    within_fp32,
    without_repeats,
)


class CuPy(Framework[Any]):
    name = "cupy.ndarray"
    array_type = cupy.ndarray

    def view(self, name: str, array: Any) -> _core.View:
        return ndarray_view(name, array, array.data.ptr, array.device.id)

    def current_stream(self, array: Any) -> int:
        with _device_of(array):
            return int(cupy.cuda.get_current_stream().ptr)

    def draw_seed(self, like: Any) -> Any:
        with _device_of(like):  # the bits of a float, because randint waits for the device
            return cupy.random.random(1).view(cupy.int64)

    def empty(self, like: Any, shape: tuple[int, ...], *, fp32: bool = False) -> Any:
        with _device_of(like):
            return cupy.empty(shape, ndarray_result_dtype(like, fp32))

    def empty_booleans(self, like: Any, shape: tuple[int, ...]) -> Any:
        with _device_of(like):
            return cupy.empty(shape, bool)

    def converted(self, array: Any, dtype_name: str) -> Any:
        with _device_of(array):
            return array.astype(dtype_name)

    def padded_copy(self, array: Any, width: int) -> Any:
        bits = _bits(array)
        with _device_of(array):
            copy = cupy.zeros((*array.shape[:-1], width), bits.dtype)
            copy[..., : array.shape[-1]] = bits
        return copy.view(array.dtype)

    def broadcast_copy(self, array: Any, *, fp32: bool) -> Any:
        with _device_of(array):
            distinct = without_repeats(array, array.strides)
            copy = within_fp32(distinct, cupy).astype("float32") if fp32 else distinct.copy()
        return cupy.broadcast_to(copy, array.shape)

    def copy_unpadded(self, destination: Any, source: Any) -> None:
        with _device_of(destination):
            _bits(destination)[...] = _bits(source)[..., : destination.shape[-1]]


def _device_of(array: Any) -> Any:
    if array.device.id == cupy.cuda.runtime.getDevice():
        return nullcontext()  # leaving a Device puts the primary context in place of the caller's
    # A Device remembers whom to restore, so threads must not share the one that an array holds.
    return cupy.cuda.Device(array.device.id)


def _bits(array: Any) -> Any:
    return array.view(cupy.uint8 if array.itemsize == 1 else cupy.uint16)


FRAMEWORK = CuPy()
