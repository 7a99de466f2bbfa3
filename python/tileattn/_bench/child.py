"""Calls attention in a child process with no framework: to time a first call, or under ncu."""

from __future__ import annotations

import contextlib
import csv
import functools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tileattn import _core
from tileattn._bench.contenders import DEFAULT, Contender, Kernels, with_kernels
from tileattn._bench.harness import Arguments, DeviceArrayHarness, Inputs, empty_output
from tileattn._bench.workloads import Workload

NCU_METRICS = {
    "tensor_pipe_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
}

Call = tuple[Workload, Contender]
Counters = dict[str, float]
Timing = tuple[float, Kernels]


def first_calls(workload: Workload) -> Iterator[tuple[str, Timing]]:
    """From an empty kernel cache, and then from the one that this filled."""
    call = (workload, DEFAULT)
    with tempfile.TemporaryDirectory(prefix="tileattn-") as folder:
        # NVRTC has a cache of its own, which would make a cold start look warm.
        variables = {"TILEATTN_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for cache in ("cold cache", "disk cache"):
            process, timings = _run([], [call], variables)
            if call not in timings:
                raise RuntimeError(f"the first call failed:\n{process.stdout}")
            yield cache, timings[call]


def find_ncu() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    if program := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return program
    raise RuntimeError(f"--ncu needs Nsight Compute, but there is no ncu on PATH or in {toolkit}")


def profile(ncu: str, calls: list[Call]) -> dict[Call, Counters]:
    """The counters of the calls that were not refused. One process does all: ncu starts slowly."""
    options = ["--clock-control", "none", "--csv", "--print-units", "base"]
    options += ["--kernel-name", "regex:^tileattn_", "--metrics", ",".join(NCU_METRICS.values())]
    process, timings = _run([ncu, *options], calls, {"LC_ALL": "C"})  # for ncu's numbers
    if "ERR_NVGPUCTRPERM" in process.stdout:
        raise RuntimeError(
            "ncu has no permission to read the GPU's counters (ERR_NVGPUCTRPERM). Run as root, in "
            "a container with --cap-add=SYS_ADMIN, or load the driver with "
            "NVreg_RestrictProfilingToAdminUsers=0"
        )
    launches = _counters_by_launch(process.stdout)
    if process.returncode != 0 or len(launches) != len(timings):
        ending = "\n".join(process.stdout.splitlines()[-8:])
        raise RuntimeError(
            f"ncu exited with status {process.returncode} and reported {len(launches)} kernels for "
            f"{len(timings)} calls. Its output ends:\n{ending}"
        )
    return dict(zip(timings, launches, strict=True))


def _counters_by_launch(output: str) -> list[Counters]:
    """The CSV has a row for each launch and metric, amid lines of progress."""
    names = {metric: name for name, metric in NCU_METRICS.items()}
    launches: dict[str, Counters] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        if name := names.get(row.get("Metric Name", "")):
            counters = launches.setdefault(row["ID"], {})
            with contextlib.suppress(ValueError):  # "n/a" on a GPU without that counter
                counters[name] = float(row["Metric Value"].replace(",", ""))
    return list(launches.values())


def _run(
    launcher: list[str], calls: list[Call], variables: dict[str, str]
) -> tuple[subprocess.CompletedProcess[str], dict[Call, Timing]]:
    """The child replaces the calls in a file by their timings, since ncu shares its stdout."""
    with tempfile.TemporaryDirectory(prefix="tileattn-") as folder:
        path = Path(folder, "calls")
        path.write_bytes(pickle.dumps(dict.fromkeys(calls)))
        process = subprocess.run(
            [*launcher, sys.executable, "-c", f"from {__name__} import main; main()", str(path)],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        timings = pickle.loads(path.read_bytes())
    return process, {call: timing for call, timing in timings.items() if timing}


def main() -> None:
    path = Path(sys.argv[1])
    timings = pickle.loads(path.read_bytes())
    for call in timings:
        try:
            timings[call] = with_kernels(_seconds, *call)
        except ValueError as refusal:
            print(refusal, flush=True)
    path.write_bytes(pickle.dumps(timings))


@functools.lru_cache(maxsize=1)
def _operands(workload: Workload) -> tuple[Inputs, Arguments]:
    harness = DeviceArrayHarness()
    return harness.inputs(workload), harness.arguments(workload)


def _seconds(workload: Workload, contender: Contender) -> float:
    (q, k, v), arguments = _operands(workload)
    attend, out = contender.bind(workload, arguments), empty_output(q, v)
    _core.synchronize(q.gpu)
    began = time.perf_counter()
    attend(q, k, v, out=out)
    _core.synchronize(q.gpu)
    return time.perf_counter() - began
