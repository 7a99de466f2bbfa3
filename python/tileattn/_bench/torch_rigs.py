"""Rigs on PyTorch's tensors, which tileattn and every peer can share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tileattn._bench.rigs import Attend, Index, Inputs, Rig, Trial

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "bool": torch.bool}


class TorchRig(Rig):
    on_gpu = False

    def __init__(self) -> None:
        self._device = "cuda" if self.on_gpu else "cpu"
        self._generator = torch.Generator(self._device).manual_seed(0)

    def random(self, sizes: tuple[int, ...], dtype: str) -> torch.Tensor:
        array = torch.empty(sizes, dtype=_DTYPES[dtype], device=self._device)
        draw = array.bernoulli_ if dtype == "bool" else array.normal_
        return draw(generator=self._generator)

    def from_numpy(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)

    def gather(self, array: torch.Tensor, places: list[Index]) -> NDArray[np.float64]:
        parts = [array[place] for place in places]
        return torch.stack(parts).cpu().double().numpy()

    @contextlib.contextmanager
    def on_timed_stream(self) -> Iterator[None]:
        yield


class TorchGraphRig(TorchRig):
    on_gpu = True

    def __init__(self) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def on_timed_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield

    def prepare(self, attend: Attend, input_sets: list[Inputs]) -> Trial:
        graph = torch.cuda.CUDAGraph()
        # The outer scope restores the stream, which a capture that fails does not.
        with self.on_timed_stream():
            attend(*input_sets[0])  # loads the kernel, or refuses, before the capture begins
            with torch.cuda.graph(graph, stream=self._stream):
                outputs = [attend(*inputs) for inputs in input_sets]

        def seconds(passes: int) -> float:
            start, stop = _new_event(), _new_event()
            start.record()
            for _ in range(passes):
                graph.replay()
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3 / (passes * len(outputs))

        for tensor in outputs[0] if isinstance(outputs[0], tuple) else outputs[:1]:
            tensor.fill_(torch.nan)
        seconds(1)
        return Trial(outputs[0], seconds, outputs)


def _new_event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
