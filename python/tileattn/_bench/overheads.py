"""What a call costs besides its kernel: the host's time, and loading or compiling the kernel."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

from tileattn import attention, attention_varlen
from tileattn._bench import machine
from tileattn._bench.child import Timing, first_calls
from tileattn._bench.contenders import with_kernels
from tileattn._bench.harness import Harness
from tileattn._bench.records import Record, rounded
from tileattn._bench.report import Report, duration
from tileattn._bench.workloads import Workload, self_attention

FIRST_CALL_SIZES = (1, 4096, 2, 128)

# So small that the GPU keeps up with the host, and so few that the launch queue never fills.
_PLAIN = self_attention(1, 128, 2, 128)
_WINDOWED = self_attention(1, 128, 2, 128, causal=True, window=(63, 0))
_PACKED = self_attention(1, 128, 2, 128, causal=True, packed=(50, 78))
_MANY_TILES = self_attention(1, 40, 8, 64, causal=True, packed=(1,) * 40)  # which need a counter
_CALLS_IN_A_BURST = 200
_BURSTS = 15


def report_overheads(workloads: list[Workload], report: Report) -> None:
    def add(cost: str, contender: str, workload: Workload, timing: Timing) -> None:
        seconds, kernels = timing
        record: Record = {
            "cost": cost,
            "contender": contender,
            "shape": str(workload.shape),
            "features": str(workload.features),
            **kernels.fields(),
            "microseconds": rounded(seconds * 1e6),
        }
        line = f"{cost:<24}{contender:<12}{duration(seconds):>10}  {workload}  {kernels}"
        report.add([line.rstrip()], [record])

    if machine.torch_runs_on("cuda"):
        for (contender, workload), timing in host_times("cuda").items():
            add("host time of a call", contender, workload, timing)
    else:
        report.add(["host time of a call: skipped, as it needs a PyTorch that can use the GPU"])
    for workload in workloads:
        for cache, timing in first_calls(workload):
            add(f"first call, {cache}", "tileattn", workload, timing)


def host_times(device: str) -> dict[tuple[str, Workload], Timing]:
    import torch

    harness = machine.harness_for(device)
    calls: dict[tuple[str, Workload], Callable[[], object]] = {}
    for workload in (_PLAIN, _WINDOWED, _PACKED, _MANY_TILES):
        calls["tileattn", workload] = _spelled_out(workload, harness)
    heads_first = [tensor.transpose(1, 2) for tensor in harness.inputs(_PLAIN)]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls["torch-sdpa", _PLAIN] = functools.partial(sdpa, *heads_first)

    samples: dict[tuple[str, Workload], list[float]] = {name: [] for name in calls}
    for _ in range(_BURSTS):
        for name, call in calls.items():
            call()
            getattr(torch, device).synchronize()
            began = time.perf_counter()
            for _ in range(_CALLS_IN_A_BURST):
                call()
            samples[name].append((time.perf_counter() - began) / _CALLS_IN_A_BURST)
    return {
        name: (statistics.median(samples[name]), with_kernels(call)[1])
        for name, call in calls.items()
    }


def _spelled_out(workload: Workload, harness: Harness) -> Callable[[], object]:
    """The call as a model writes it. Unpacking a dict of options would be timed too."""
    q, k, v = harness.inputs(workload)
    causal, window = workload.shape.causal, workload.features.window
    if not workload.features.packed:
        return lambda: attention(q, k, v, causal=causal, window=window)
    starts, most = harness.arguments(workload)["cu_seqlens_q"], max(workload.features.packed)
    return lambda: attention_varlen(
        q, k, v, starts, starts, max_seqlen_q=most, max_seqlen_k=most, causal=causal
    )
