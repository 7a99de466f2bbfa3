"""Checks the contenders on one workload, and times those that are right."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tileattn import _core
from tileattn._bench.arguments import Arguments, arguments_for
from tileattn._bench.contenders import Contender, selected_config
from tileattn._bench.pages import unpaged
from tileattn._bench.reference import ERROR_LIMITS, Reference
from tileattn._bench.rigs import Inputs, Rig, Trial
from tileattn._bench.workloads import Workload

_L2_CACHES_OF_INPUT = 3
_MOST_INPUT_SETS = 64


@dataclass
class Result:
    workload: Workload
    contender: Contender
    status: Literal["ok", "wrong", "skipped", "failed"] = "ok"
    config: str = ""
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


def measure(workload: Workload, contenders: list[Contender], rig: Rig) -> list[Result]:
    shape = workload.shape
    set_count = _input_set_count(workload) if rig.on_gpu else 1
    input_sets = [rig.inputs(workload) for _ in range(set_count)]
    arguments = arguments_for(workload, rig)
    prepare, error_of = _steps_for(workload, rig, input_sets, arguments)
    results = [Result(workload, contender) for contender in contenders]

    right: list[tuple[Result, Trial]] = []
    for result in results:
        contender = result.contender
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="tileattn._bench.peers")
                trial = prepare(contender)
            result.error = error_of(trial.output)
        except Exception as error:  # a peer may raise anything
            result.status = "skipped" if _is_refusal(error, contender) else "failed"
            result.note = str(error).strip().partition("\n")[0] or type(error).__name__
            continue
        if rig.on_gpu and contender.role != "peer":
            result.config = str(selected_config(workload, contender.config) or "")
        if result.error <= ERROR_LIMITS[shape.dtype]:
            right.append((result, trial))
        else:
            result.status = "wrong"
            result.note = f"the error may be at most {ERROR_LIMITS[shape.dtype]:g}"

    medians = _core.median_seconds([trial.seconds for _, trial in right])
    for (result, _), seconds in zip(right, medians, strict=True):
        result.seconds = seconds
    return results


def _steps_for(
    workload: Workload, rig: Rig, input_sets: list[Inputs], arguments: Arguments
) -> tuple[Callable[[Contender], Trial], Callable[[Any], float]]:
    """What makes a trial of a contender, and what gives the error of a trial's output."""

    @functools.cache  # which also keeps the copies allocated while graphs read them
    def unpaged_sets() -> list[Inputs]:
        return [unpaged(workload, inputs, arguments["page_table"]) for inputs in input_sets]

    def forward(contender: Contender) -> Trial:
        attend = contender.bind(workload, arguments)
        needs_copies = workload.features.page_size and not contender.reads_pages
        return rig.prepare(attend, unpaged_sets() if needs_copies else input_sets)

    if not workload.features.backward:
        return forward, Reference(workload, rig, input_sets[0], arguments).error_of
    from tileattn._bench.backward import Backward
    from tileattn._bench.torch_rigs import TorchRig

    assert isinstance(rig, TorchRig)
    backward = Backward(workload, rig, input_sets, arguments)
    return lambda each: backward.prepare(
        each.bind(workload, arguments)
    ), backward.reference.error_of


def _is_refusal(error: Exception, contender: Contender) -> bool:
    # flash-attn can be built without a feature, and then says so in a RuntimeError.
    lacks_feature = contender.role == "peer" and "not support" in str(error)
    return lacks_feature or isinstance(error, ValueError)


def _input_set_count(workload: Workload) -> int:
    """Enough that a set has left the L2 cache by the time it is read again."""
    set_bytes = 2 * sum(map(math.prod, workload.input_sizes))
    wanted_bytes = _L2_CACHES_OF_INPUT * _core.Gpu.present(0).l2_bytes
    return min(1 + wanted_bytes // set_bytes, _MOST_INPUT_SETS)
