"""Checks the contenders on one workload, and times those that are right."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tileattn import _core
from tileattn._bench.checks import GradientCheck, OutputCheck, error_limit
from tileattn._bench.contenders import Contender, Kernels, with_kernels
from tileattn._bench.harness import Arguments, Harness, Inputs, Trial
from tileattn._bench.workloads import FP8_SCALES, Workload

_L2_CACHES_OF_INPUT = 3
_MOST_INPUT_SETS = 64

# What prepares a contender, and what gives the error of its output.
_Steps = tuple[Callable[[Contender], Trial], Callable[[Any], float]]


@dataclass
class Result:
    workload: Workload
    contender: Contender
    status: Literal["ok", "wrong", "skipped", "failed"] = "ok"
    kernels: Kernels = field(default_factory=Kernels)
    note: str = ""
    error: float | None = None
    seconds: float | None = None
    counters: dict[str, float] = field(default_factory=dict)

    @property
    def tflops(self) -> float | None:
        return self.workload.flops / self.seconds / 1e12 if self.seconds else None

    @property
    def kv_tb_per_s(self) -> float | None:
        kv_bytes = self.workload.kv_bytes
        return kv_bytes / self.seconds / 1e12 if kv_bytes and self.seconds else None


def measure(workload: Workload, contenders: list[Contender], harness: Harness) -> list[Result]:
    set_count = _input_set_count(workload) if harness.on_gpu else 1
    input_sets = [harness.inputs(workload) for _ in range(set_count)]
    steps = _backward_steps if workload.features.backward else _forward_steps
    prepare, error_of = steps(workload, harness, input_sets, harness.arguments(workload))
    results = [Result(workload, contender) for contender in contenders]

    right: list[tuple[Result, Trial]] = []
    for result in results:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="tileattn._bench.peers")
                trial, result.kernels = with_kernels(prepare, result.contender)
            result.error = error_of(trial.output)
        except Exception as error:  # a peer may raise anything
            result.status = "skipped" if _is_refusal(error, result.contender) else "failed"
            result.note = str(error).strip().partition("\n")[0] or type(error).__name__
            continue
        quantises_queries = result.contender.quantises_queries(workload)
        if quantises_queries:
            result.note = "its queries were rounded to e4m3 before the timing"
        limit = error_limit(workload, quantises_queries=quantises_queries)
        if result.error <= limit:
            right.append((result, trial))
        else:
            result.status, result.note = "wrong", f"the error may be at most {limit:g}"

    medians = _core.median_seconds([trial.seconds for _, trial in right])
    for (result, _), seconds in zip(right, medians, strict=True):
        result.seconds = seconds
    return results


def _forward_steps(
    workload: Workload, harness: Harness, input_sets: list[Inputs], arguments: Arguments
) -> _Steps:
    def unpaged(cache: Any) -> Any:
        return cache[arguments["page_table"]].flatten(1, 2)[:, : workload.shape.seq_k]

    @functools.cache  # which also keeps the copies allocated while graphs read them
    def unpaged_sets() -> list[Inputs]:
        return [(q, unpaged(k), unpaged(v)) for q, k, v in input_sets]

    @functools.cache
    def quantised_sets() -> list[Inputs]:
        from tileattn._bench.torch_harness import quantised

        return [(quantised(q.float(), FP8_SCALES["q"]), k, v) for q, k, v in input_sets]

    def prepare(contender: Contender) -> Trial:
        attend = contender.bind(workload, arguments)
        if contender.quantises_queries(workload):
            return harness.prepare(attend, quantised_sets())
        needs_copies = workload.features.page_size and not contender.reads_pages
        return harness.prepare(attend, unpaged_sets() if needs_copies else input_sets)

    return prepare, OutputCheck(workload, harness, input_sets[0], arguments).error_of


def _backward_steps(
    workload: Workload, harness: Harness, input_sets: list[Inputs], arguments: Arguments
) -> _Steps:
    from tileattn._bench.torch_harness import TorchHarness

    assert isinstance(harness, TorchHarness)
    sizes = (*workload.input_sizes[0][:-1], workload.dim_v)
    d_outs = [harness.random(sizes, workload.shape.dtype) for _ in input_sets]
    check = GradientCheck(workload, harness, input_sets[0], arguments, d_outs[0])
    whole, checked = d_outs[0].clone(), d_outs[0].new_zeros(sizes)
    checked[..., check.rows, :, :] = whole[..., check.rows, :, :]
    learned = [arguments["bias"].requires_grad_()] if workload.features.learned else []

    def prepare(contender: Contender) -> Trial:
        attend, deterministic = contender.bind(workload, arguments), workload.features.deterministic
        d_outs[0].copy_(checked)
        try:
            return harness.prepare_backward(
                attend, input_sets, d_outs, learned=learned, deterministic=deterministic
            )
        finally:
            d_outs[0].copy_(whole)  # zeros draw less power, and would flatter the timing

    return prepare, check.error_of


def _is_refusal(error: Exception, contender: Contender) -> bool:
    # flash-attn can be built without a feature, and then says so in a RuntimeError.
    lacks_feature = contender.role == "peer" and "not support" in str(error)
    return lacks_feature or isinstance(error, ValueError)


def _input_set_count(workload: Workload) -> int:
    """Enough that a set has left the L2 cache by the time it is read again."""
    wanted_bytes = _L2_CACHES_OF_INPUT * _core.Gpu.present(0).l2_bytes
    return min(1 + wanted_bytes // workload.input_bytes, _MOST_INPUT_SETS)
