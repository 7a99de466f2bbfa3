"""An array on a GPU that needs no framework, for the benchmark and the tests."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tileattn import _core


@dataclass(frozen=True)
class DeviceArray:
    """A strided view of a buffer. As in NumPy, the offset and the strides count bytes."""

    buffer: _core.DeviceBuffer
    gpu: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    stream: int = 0  # on which a call is queued that takes this array as q

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DTypeLike, gpu: int = 0) -> DeviceArray:
        element = np.dtype(dtype)
        strides = tuple(element.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        buffer = _core.DeviceBuffer(gpu, element.itemsize * math.prod(shape))
        return DeviceArray(buffer, gpu, element, shape, strides)

    @staticmethod
    def from_numpy(values: NDArray[Any], gpu: int = 0) -> DeviceArray:
        array = DeviceArray.empty(values.shape, values.dtype, gpu)
        array.buffer.upload(values.tobytes())
        return array

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def to_numpy(self) -> NDArray[Any]:
        return self._view_of(self.buffer.download())

    def assign(self, values: NDArray[Any]) -> None:
        memory = self.buffer.download()
        self._view_of(memory)[...] = values
        self.buffer.upload(bytes(memory))

    def _view_of(self, memory: bytearray) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)
