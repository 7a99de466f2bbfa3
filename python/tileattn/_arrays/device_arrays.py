"""The library's own device arrays. Their copies pass through the host."""

from __future__ import annotations

import dataclasses

import numpy as np

from tileattn import _core
from tileattn._arrays import numpy_arrays
from tileattn._arrays.base import Framework, ndarray_result_dtype, ndarray_view
from tileattn._arrays.device_array import DeviceArray


class DeviceArrays(Framework[DeviceArray]):
    name = "DeviceArray"
    array_type = DeviceArray

    def view(self, name: str, array: DeviceArray) -> _core.View:
        return ndarray_view(name, array, array.buffer.address + array.offset, array.gpu)

    def current_stream(self, array: DeviceArray) -> int:
        return array.stream

    def draw_seed(self, like: DeviceArray) -> DeviceArray:
        return DeviceArray.from_numpy(numpy_arrays.FRAMEWORK.draw_seed(like), like.gpu)

    def empty(
        self, like: DeviceArray, shape: tuple[int, ...], *, fp32: bool = False
    ) -> DeviceArray:
        return DeviceArray.empty(shape, ndarray_result_dtype(like, fp32), like.gpu)

    def empty_booleans(self, like: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
        return DeviceArray.empty(shape, bool, like.gpu)

    def converted(self, array: DeviceArray, dtype_name: str) -> DeviceArray:
        return DeviceArray.from_numpy(array.to_numpy().astype(dtype_name), array.gpu)

    def padded_copy(self, array: DeviceArray, width: int) -> DeviceArray:
        padded = numpy_arrays.FRAMEWORK.padded_copy(array.to_numpy(), width)
        return DeviceArray.from_numpy(padded, array.gpu)

    def broadcast_copy(self, array: DeviceArray, *, fp32: bool) -> DeviceArray:
        compact = numpy_arrays.compact_copy(array.to_numpy(), fp32=fp32)
        strides = np.broadcast_to(compact, array.shape).strides
        copy = DeviceArray.from_numpy(compact, array.gpu)
        return dataclasses.replace(copy, shape=array.shape, strides=strides)

    def copy_unpadded(self, destination: DeviceArray, source: DeviceArray) -> None:
        destination.assign(source.to_numpy()[..., : destination.shape[-1]])


FRAMEWORK = DeviceArrays()
