"""Harnesses on PyTorch's tensors, which tileattn and every peer can share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from tileattn._bench.harness import LARGEST_E4M3, Attend, Harness, Inputs, Reader, Trial

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "bool": torch.bool}


def quantised(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return (tensor / scale).clamp_(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn)


class TorchHarness(Harness):
    def __init__(self) -> None:
        self._device = "cuda" if self.on_gpu else "cpu"
        self._generator = torch.Generator(self._device).manual_seed(0)

    def random(self, sizes: tuple[int, ...], dtype: str) -> torch.Tensor:
        array = torch.empty(sizes, dtype=DTYPES[dtype], device=self._device)
        draw = array.bernoulli_ if dtype == "bool" else array.normal_
        return draw(generator=self._generator)

    def random_e4m3(self, sizes: tuple[int, ...], scale: float) -> torch.Tensor:
        return quantised(self.random(sizes, "fp16"), scale)

    def from_numpy(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)

    def reader(self, array: torch.Tensor) -> Reader:
        if array.dtype == torch.float8_e4m3fn:  # which not every PyTorch can index
            stored = array.view(torch.uint8)
            return lambda index: stored[index].cpu().view(array.dtype).double().numpy()
        return lambda index: array[index].cpu().double().numpy()

    def prepare_backward(
        self,
        attend: Attend,
        input_sets: list[Inputs],
        d_outs: list[Any],
        *,
        learned: list[Any],
        deterministic: bool,
    ) -> Trial:
        """Runs each forward once. The trial's output is the gradients of q, k, v and `learned`."""
        recorded: list[Inputs] = []
        with _deterministic_algorithms() if deterministic else contextlib.nullcontext():
            with self._on_timed_stream():  # a backward runs on the stream of its forward
                for inputs, d_out in zip(input_sets, d_outs, strict=True):
                    leaves = [each.detach().requires_grad_() for each in inputs]
                    recorded.append((attend(*leaves), leaves + learned, d_out))
            gradients = functools.partial(torch.autograd.grad, retain_graph=True)
            trial = self.prepare(gradients, recorded)
        return replace(trial, memory=(trial.memory, recorded))

    @contextlib.contextmanager
    def _on_timed_stream(self) -> Iterator[None]:
        yield


class TorchGraphHarness(TorchHarness):
    on_gpu = True

    def __init__(self) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def _on_timed_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield

    def prepare(self, attend: Attend, input_sets: list[Inputs]) -> Trial:
        graph = torch.cuda.CUDAGraph()
        # The outer scope restores the stream, which a capture that fails does not.
        with self._on_timed_stream():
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


@contextlib.contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    """PyTorch's attention has no other switch. Its filling of new tensors is not to be timed."""
    settings: Any = torch.utils.deterministic
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_filling = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)
        settings.fill_uninitialized_memory = was_filling
