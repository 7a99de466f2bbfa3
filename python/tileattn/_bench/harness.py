"""A harness makes a workload's arrays and times calls on them. These need no framework."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tileattn import _core
from tileattn._arrays import FRAMEWORK_BY_TYPE
from tileattn._arrays.base import ndarray_result_dtype
from tileattn._arrays.device_array import DeviceArray
from tileattn._arrays.device_arrays import DeviceArrays
from tileattn._bench.workloads import Workload

Inputs = tuple[Any, Any, Any]
Arguments = dict[str, Any]  # tileattn's keywords, which all input sets and peers share
Reader = Callable[[Any], NDArray[np.float64]]  # from an index to that part of an array
Attend = Callable[..., Any]  # from q, k and v to the output, all in tileattn's layout

LARGEST_E4M3 = 448

_NUMPY_DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
_POOL_LENGTH = 262_147  # a prime, so that it repeats in step with no axis
_LARGEST_SINK = 7  # it outweighs hundreds of keys, so the check notices when it is left out


@dataclass(frozen=True)
class Trial:
    """A contender that is ready to be timed."""

    output: Any  # for the first input set, written in the very way that is timed
    seconds: Callable[[int], float]  # of one call, from that many passes over the input sets
    memory: object = None  # that a graph writes, and that must therefore stay allocated


class Harness(ABC):
    on_gpu = False

    @abstractmethod
    def random(self, sizes: tuple[int, ...], dtype: str) -> Any:
        """A new array of unit-normal numbers or, if the dtype is "bool", of coin flips."""

    @abstractmethod
    def random_e4m3(self, sizes: tuple[int, ...], scale: float) -> Any:
        """A new array whose numbers, times `scale`, are unit-normal."""

    @abstractmethod
    def from_numpy(self, values: NDArray[Any]) -> Any:
        """The values as an array of this harness."""

    @abstractmethod
    def reader(self, array: Any) -> Reader:
        """Brings parts of the array to the host."""

    def inputs(self, workload: Workload) -> Inputs:
        def draw(name: str, sizes: tuple[int, ...]) -> Any:
            if scale := workload.scales.get(name):
                return self.random_e4m3(sizes, scale)
            return self.random(sizes, workload.shape.dtype)

        q_sizes, k_sizes, v_sizes = workload.input_sizes
        q, k = draw("q", q_sizes), draw("k", k_sizes)
        is_latent = workload.features.latent
        return q, k, self.first_columns(k, workload.dim_v) if is_latent else draw("v", v_sizes)

    def first_columns(self, array: Any, count: int) -> Any:
        return array[..., :count]

    def arguments(self, workload: Workload) -> Arguments:
        shape, features = workload.shape, workload.features

        def int32(values: Any) -> Any:
            return self.from_numpy(np.array(values, np.int32))

        arguments: Arguments = {"causal": shape.causal}
        for name in ("window", "softcap", "deterministic"):
            if value := getattr(features, name):
                arguments[name] = value
        if lengths := features.packed or features.seqlens_q:
            arguments["cu_seqlens_q"] = int32(np.cumsum([0, *lengths]))
        if features.packed:
            arguments["cu_seqlens_k"] = arguments["cu_seqlens_q"]
            arguments["max_seqlen_q"] = arguments["max_seqlen_k"] = max(features.packed)
        if features.page_size:
            arguments["seqlens_k"] = int32(workload.seqlens_k)
            arguments["page_table"] = int32(workload.page_table())
        if features.key_range:
            arguments["key_range"] = int32([[0, shape.seq_k]] * shape.batch)
        if features.top_k:
            arguments["key_indices"] = self.from_numpy(workload.key_indices())
        if features.alibi:
            slopes = 2 ** (-8 * np.arange(1, shape.heads + 1) / shape.heads)
            arguments["alibi_slopes"] = self.from_numpy(slopes.astype(np.float32))
        if features.sinks:
            sinks = np.linspace(_LARGEST_SINK, 0, shape.heads, dtype=np.float32)
            arguments["sinks"] = self.from_numpy(sinks)
        for name, scale in workload.scales.items():
            arguments[f"{name}_scale"] = self.from_numpy(np.full(shape.kv_heads, scale, np.float32))
        if features.bias:
            arguments["bias"] = self.random((1, shape.heads, shape.seq_q, shape.seq_k), shape.dtype)
        if features.mask == "padding":
            arguments["mask"] = self.from_numpy(np.ones((shape.batch, 1, 1, shape.seq_k), np.bool_))
        if features.mask == "random":
            arguments["mask"] = self.random((shape.batch, 1, shape.seq_q, shape.seq_k), "bool")
        return arguments

    def prepare(self, attend: Attend, input_sets: list[Inputs]) -> Trial:
        """Plain calls, timed by the host's clock."""

        def seconds(passes: int) -> float:
            began = time.perf_counter()
            for inputs in input_sets * passes:
                attend(*inputs)
            return (time.perf_counter() - began) / (passes * len(input_sets))

        return Trial(attend(*input_sets[0]), seconds)


class NumPyHarness(Harness):
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def random(self, sizes: tuple[int, ...], dtype: str) -> Any:
        pool = self._pool(sizes)
        values = pool > 0 if dtype == "bool" else pool.astype(_NUMPY_DTYPES[dtype])
        return self.from_numpy(np.resize(values, sizes))

    def random_e4m3(self, sizes: tuple[int, ...], scale: float) -> Any:
        pool = (self._pool(sizes) / scale).clip(-LARGEST_E4M3, LARGEST_E4M3)
        return self.from_numpy(np.resize(pool.astype(ml_dtypes.float8_e4m3fn), sizes))

    def from_numpy(self, values: NDArray[Any]) -> Any:
        return values

    def reader(self, array: Any) -> Reader:
        return lambda index: array[index].astype(np.float64)

    def _pool(self, sizes: tuple[int, ...]) -> NDArray[np.float32]:
        """Drawing every element of a large array would take longer than timing attention on it."""
        return self._generator.standard_normal(min(math.prod(sizes), _POOL_LENGTH), np.float32)


class DeviceArrayHarness(NumPyHarness):
    """A GPU with nothing but its driver, on which only tileattn runs."""

    on_gpu = True

    def from_numpy(self, values: NDArray[Any]) -> DeviceArray:
        return DeviceArray.from_numpy(values)

    def first_columns(self, array: DeviceArray, count: int) -> DeviceArray:
        return replace(array, shape=(*array.shape[:-1], count))

    def reader(self, array: DeviceArray) -> Reader:
        return super().reader(array.to_numpy())

    def prepare(self, attend: Attend, input_sets: list[Inputs]) -> Trial:
        first, _, values = input_sets[0]
        step = 16 // values.itemsize
        if first.shape[-1] % step or values.shape[-1] % step:
            raise ValueError(
                f"padding the head dim to a multiple of {step} in a graph needs PyTorch"
            )
        outputs = [empty_output(first, values) for _ in input_sets]
        attend(*input_sets[0], out=outputs[0])  # loads the kernel
        output_bytes = math.prod(outputs[0].shape) * outputs[0].itemsize
        outputs[0].buffer.upload(b"\xff" * output_bytes)  # NaN
        _core.synchronize(first.gpu)  # the graph's stream waits for no other
        written = list(outputs)

        def queue_calls(stream: int) -> None:
            for (q, k, v), out in zip(input_sets, outputs, strict=True):
                captured = _CapturedArray(**vars(replace(q, stream=stream)), allocations=written)
                attend(captured, k, v, out=out)

        graph = _core.Graph(first.gpu, queue_calls)
        graph.seconds(1)
        return Trial(outputs[0], lambda passes: graph.seconds(passes) / len(outputs), written)


def empty_output(q: DeviceArray, v: DeviceArray) -> DeviceArray:
    return DeviceArray.empty((*q.shape[:-1], v.shape[-1]), ndarray_result_dtype(q, fp32=False))


@dataclass(frozen=True)
class _CapturedArray(DeviceArray):
    """The q of a call that a graph captures. Its workspace must outlive the call."""

    allocations: list[DeviceArray] = field(default_factory=list)


class _KeepsAllocations(DeviceArrays):
    def empty(
        self, like: DeviceArray, shape: tuple[int, ...], *, fp32: bool = False
    ) -> DeviceArray:
        assert isinstance(like, _CapturedArray)
        like.allocations.append(super().empty(like, shape, fp32=fp32))
        return like.allocations[-1]


FRAMEWORK_BY_TYPE[_CapturedArray] = _KeepsAllocations()
