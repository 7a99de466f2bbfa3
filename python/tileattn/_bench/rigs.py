"""Where the inputs live and how calls on them are timed, with NumPy alone."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tileattn import _core
from tileattn._arrays.device_array import DeviceArray
from tileattn._bench.recorded_array import RecordedArray
from tileattn._bench.workloads import Workload

Inputs = tuple[Any, Any, Any]
Index = tuple[int | list[int] | slice, ...]  # of the leading axes
Attend = Callable[..., Any]  # from q, k and v to the output, all in tileattn's layout

_NUMPY_DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
_POOL_LENGTH = 262_147  # a prime, so that it repeats in step with no axis


@dataclass(frozen=True)
class Trial:
    """A contender that is ready to be timed."""

    output: Any  # for the first input set, written in the very way that is timed
    seconds: Callable[[int], float]  # of one call, from that many passes over the input sets
    memory: object = None  # that a graph writes, and that must therefore stay allocated


class Rig(ABC):
    on_gpu: bool

    @abstractmethod
    def random(self, sizes: tuple[int, ...], dtype: str) -> Any:
        """A new array of unit-normal numbers or, if the dtype is "bool", of coin flips."""

    @abstractmethod
    def from_numpy(self, values: NDArray[Any]) -> Any:
        """The values as an array of this rig."""

    @abstractmethod
    def gather(self, array: Any, places: list[Index]) -> NDArray[np.float64]:
        """The parts of the array at the places, stacked."""

    def inputs(self, workload: Workload) -> Inputs:
        q, k, v = (self.random(sizes, workload.shape.dtype) for sizes in workload.input_sizes)
        return q, k, v

    def prepare(self, attend: Attend, input_sets: list[Inputs]) -> Trial:
        """Plain calls, timed by the host's clock."""

        def seconds(passes: int) -> float:
            began = time.perf_counter()
            for inputs in input_sets * passes:
                attend(*inputs)
            return (time.perf_counter() - began) / (passes * len(input_sets))

        return Trial(attend(*input_sets[0]), seconds)


class NumPyRig(Rig):
    on_gpu = False

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def random(self, sizes: tuple[int, ...], dtype: str) -> Any:
        # Drawing every element of a large array would take longer than timing attention on it.
        pool = self._generator.standard_normal(min(math.prod(sizes), _POOL_LENGTH), np.float32)
        values = pool > 0 if dtype == "bool" else pool.astype(_NUMPY_DTYPES[dtype])
        return self.from_numpy(np.resize(values, sizes))

    def from_numpy(self, values: NDArray[Any]) -> Any:
        return values

    def gather(self, array: Any, places: list[Index]) -> NDArray[np.float64]:
        return np.stack([array[place] for place in places]).astype(np.float64)


class DeviceArrayRig(NumPyRig):
    """A GPU with nothing but its driver, on which only tileattn runs."""

    on_gpu = True

    def from_numpy(self, values: NDArray[Any]) -> DeviceArray:
        return DeviceArray.from_numpy(values)

    def gather(self, array: DeviceArray, places: list[Index]) -> NDArray[np.float64]:
        return super().gather(array.to_numpy(), places)

    def prepare(self, attend: Attend, input_sets: list[Inputs]) -> Trial:
        first, _, values = input_sets[0]
        if first.shape[-1] % 8 or values.shape[-1] % 8:
            raise ValueError("padding the head dim to a multiple of 8 in a graph needs PyTorch")
        outputs = [empty_output(first, values) for _ in input_sets]
        attend(*input_sets[0], out=outputs[0])  # loads the kernel
        outputs[0].buffer.upload(b"\xff" * (math.prod(outputs[0].shape) * first.itemsize))  # NaN
        _core.synchronize(first.gpu)  # the graph's stream waits for no other
        written = list(outputs)

        def queue_calls(stream: int) -> None:
            for (q, k, v), out in zip(input_sets, outputs, strict=True):
                attend(RecordedArray.of(q, stream, written), k, v, out=out)

        graph = _core.Graph(first.gpu, queue_calls)
        graph.seconds(1)
        return Trial(outputs[0], lambda passes: graph.seconds(passes) / len(outputs), written)


def empty_output(q: DeviceArray, v: DeviceArray) -> DeviceArray:
    return DeviceArray.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
