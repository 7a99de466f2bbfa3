"""What a call costs besides its kernel: the host's time, and loading or compiling the kernel."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

from tileattn._bench import child, machine
from tileattn._bench.arguments import arguments_for
from tileattn._bench.contenders import selected_config
from tileattn._bench.records import Record, rounded
from tileattn._bench.report import Report
from tileattn._bench.rigs import Rig
from tileattn._bench.tables import duration
from tileattn._bench.workloads import Workload, self_attention
from tileattn._ops.attention import attention, attention_varlen

FIRST_CALL_SIZES = (1, 4096, 2, 128)

# So small that the GPU keeps up with the host, and so few that the launch queue never fills.
_PLAIN = self_attention(1, 128, 2, 128)
_WINDOWED = self_attention(1, 128, 2, 128, causal=True, window=(63, 0))
_PACKED = self_attention(1, 128, 2, 128, causal=True, packed=(50, 78))
_MANY_TILES = self_attention(1, 40, 8, 64, causal=True, packed=(1,) * 40)  # which need a counter
_CALLS_IN_A_BURST = 200
_BURSTS = 15


def report_overheads(workloads: list[Workload], report: Report) -> None:
    def add(cost: str, contender: str, workload: Workload, seconds: float) -> None:
        config = selected_config(workload) if contender == "tileattn" else None
        record: Record = {
            "cost": cost,
            "contender": contender,
            "shape": str(workload.shape),
            "features": str(workload.features),
            "config": str(config or ""),
            "microseconds": rounded(seconds * 1e6),
        }
        report.add([f"{cost:<24}{contender:<12}{duration(seconds):>10}  {workload}"], [record])

    if machine.torch_runs_on("cuda"):
        for (contender, workload), seconds in host_seconds("cuda").items():
            add("host time of a call", contender, workload, seconds)
    else:
        report.add(["host time of a call: skipped, as it needs a PyTorch that can use the GPU"])
    for workload in workloads:
        for cache, seconds in _first_call_seconds(workload):
            add(f"first call, {cache}", "tileattn", workload, seconds)


def host_seconds(device: str) -> dict[tuple[str, Workload], float]:
    import torch

    rig = machine.rig_for(device)
    calls: dict[tuple[str, Workload], Callable[[], object]] = {}
    for workload in (_PLAIN, _WINDOWED, _PACKED, _MANY_TILES):
        calls["tileattn", workload] = _spelled_out(workload, rig)
    heads_first = [tensor.transpose(1, 2) for tensor in rig.inputs(_PLAIN)]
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
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _spelled_out(workload: Workload, rig: Rig) -> Callable[[], object]:
    """The call as a model writes it. Unpacking a dict of options would be timed too."""
    q, k, v = rig.inputs(workload)
    causal, window = workload.shape.causal, workload.features.window
    if not workload.features.packed:
        return lambda: attention(q, k, v, causal=causal, window=window)
    starts, most = arguments_for(workload, rig)["cu_seqlens_q"], max(workload.features.packed)
    return lambda: attention_varlen(
        q, k, v, starts, starts, max_seqlen_q=most, max_seqlen_k=most, causal=causal
    )


def _first_call_seconds(workload: Workload) -> Iterator[tuple[str, float]]:
    # The config is named because the temporary cache holds none of the user's tuning.
    command = child.command([(workload, selected_config(workload))])
    with tempfile.TemporaryDirectory(prefix="tileattn-") as folder:
        # NVRTC has a cache of its own, which would make a cold start look warm.
        variables = os.environ | {"TILEATTN_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for cache in ("cold cache", "disk cache"):
            process = subprocess.run(command, env=variables, capture_output=True, text=True)
            if not (ran := child.seconds_by_job(process.stdout)):
                raise RuntimeError(f"the first call failed:\n{process.stdout}{process.stderr}")
            yield cache, ran[0]
