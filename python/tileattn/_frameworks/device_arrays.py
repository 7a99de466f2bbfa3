"""The library's own device arrays. Their copies pass through the host."""

from __future__ import annotations

import dataclasses

import numpy as np

from tileattn import _core
from tileattn._device_array import DeviceArray
from tileattn._frameworks import numpy_arrays
from tileattn._frameworks.base import Framework, ndarray_view


class DeviceArrays(Framework[DeviceArray]):
    name = "DeviceArray"
    array_type = DeviceArray

    def view(self, name: str, array: DeviceArray) -> _core.View:
        return ndarray_view(name, array, array.buffer.address + array.offset, array.card)

    def current_stream(self, array: DeviceArray) -> int:
        return array.stream

    def draw_seed(self, like: DeviceArray) -> DeviceArray:
        return DeviceArray.from_numpy(numpy_arrays.FRAMEWORK.draw_seed(like), like.card)

    def empty(
        self, like: DeviceArray, shape: tuple[int, ...], *, fp32: bool = False
    ) -> DeviceArray:
        return DeviceArray.empty(shape, np.float32 if fp32 else like.dtype, like.card)

    def padded_copy(self, array: DeviceArray, width: int) -> DeviceArray:
        padded = numpy_arrays.FRAMEWORK.padded_copy(array.to_numpy(), width)
        return DeviceArray.from_numpy(padded, array.card)

    def broadcast_copy(self, array: DeviceArray, *, fp32: bool) -> DeviceArray:
        compact = numpy_arrays.compact_copy(array.to_numpy(), fp32=fp32)
        strides = np.broadcast_to(compact, array.shape).strides
        copy = DeviceArray.from_numpy(compact, array.card)
        return dataclasses.replace(copy, shape=array.shape, strides=strides)

    def copy_unpadded(self, destination: DeviceArray, source: DeviceArray) -> None:
        destination.assign(source.to_numpy()[..., : destination.shape[-1]])


FRAMEWORK = DeviceArrays()
