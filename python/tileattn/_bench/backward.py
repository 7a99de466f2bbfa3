"""Sets up the backward pass of any contender, through PyTorch's autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tileattn._bench.arguments import Arguments
from tileattn._bench.gradient_reference import GradientReference
from tileattn._bench.rigs import Attend, Inputs, Trial
from tileattn._bench.torch_rigs import TorchRig
from tileattn._bench.workloads import Workload


class Backward:
    def __init__(
        self, workload: Workload, rig: TorchRig, input_sets: list[Inputs], arguments: Arguments
    ) -> None:
        sizes = (*workload.input_sizes[0][:-1], workload.dim_v)
        self._rig, self._input_sets = rig, input_sets
        self._deterministic = workload.features.deterministic
        self._d_outs = [rig.random(sizes, workload.shape.dtype) for _ in input_sets]
        self.reference = GradientReference(workload, input_sets[0], self._d_outs[0], arguments)

    def prepare(self, attend: Attend) -> Trial:
        """Runs each forward once. The trial's output is the gradients of q, k and v."""
        recorded: list[Inputs] = []
        with _deterministic_algorithms() if self._deterministic else contextlib.nullcontext():
            with self._rig.on_timed_stream():  # a backward runs on the stream of its forward
                for inputs, d_out in zip(self._input_sets, self._d_outs, strict=True):
                    leaves: list[Tensor] = [each.detach().requires_grad_() for each in inputs]
                    recorded.append((attend(*leaves), leaves, d_out))
            gradients = functools.partial(torch.autograd.grad, retain_graph=True)
            trial = self._rig.prepare(gradients, recorded)
        return replace(trial, memory=(trial.memory, recorded))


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
