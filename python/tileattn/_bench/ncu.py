"""Hardware counters of tileattn's kernels, from Nsight Compute."""

from __future__ import annotations

import contextlib
import csv
import os
import shutil
import subprocess
from pathlib import Path

from tileattn._bench import child

METRICS = {
    "tensor_pipe_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
}

Counters = dict[str, float]


def find_ncu() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    if program := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return program
    raise RuntimeError(f"--ncu needs Nsight Compute, but there is no ncu on PATH or in {toolkit}")


def profile(ncu: str, jobs: list[child.Job]) -> list[Counters]:
    """Each job's counters, or none if it was refused. One process does all: ncu starts slowly."""
    options = ["--clock-control", "none", "--csv", "--print-units", "base"]
    options += ["--kernel-name", "regex:^tileattn_", "--metrics", ",".join(METRICS.values())]
    process = subprocess.run(
        [ncu, *options, *child.command(jobs)],
        env=os.environ | {"LC_ALL": "C"},  # its numbers follow the locale
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if "ERR_NVGPUCTRPERM" in process.stdout:
        raise RuntimeError(
            "ncu has no permission to read the GPU's counters (ERR_NVGPUCTRPERM). Run as root, in "
            "a container with --cap-add=SYS_ADMIN, or load the driver with "
            "NVreg_RestrictProfilingToAdminUsers=0"
        )
    ran, kernels = child.seconds_by_job(process.stdout), _kernels(process.stdout)
    if process.returncode != 0 or len(kernels) != len(ran):
        last_words = "\n".join(process.stdout.splitlines()[-8:])
        raise RuntimeError(
            f"ncu exited with status {process.returncode} and reported {len(kernels)} kernels for "
            f"{len(ran)} calls. Its output ends:\n{last_words}"
        )
    by_job = dict(zip(ran, kernels, strict=True))
    return [by_job.get(number, {}) for number in range(len(jobs))]


def _kernels(output: str) -> list[Counters]:
    """The CSV has a row for each launch and metric, amid lines of progress."""
    names = {metric: name for name, metric in METRICS.items()}
    launches: dict[str, Counters] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        if name := names.get(row.get("Metric Name", "")):
            counters = launches.setdefault(row["ID"], {})
            with contextlib.suppress(ValueError):  # "n/a" on a GPU without that counter
                counters[name] = float(row["Metric Value"].replace(",", ""))
    return list(launches.values())
