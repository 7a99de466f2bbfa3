"""Calls attention on the GPU in a process of its own, with no framework.

It makes one call for each job, and prints the number and the seconds of those that ran.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import sys
import time
from typing import Any

from tileattn import Config, _core
from tileattn._bench.arguments import Arguments, arguments_for
from tileattn._bench.contenders import DEFAULT
from tileattn._bench.features import Features
from tileattn._bench.rigs import DeviceArrayRig, Inputs, empty_output
from tileattn._bench.workloads import Workload
from tileattn._ops.shape import Shape

Job = tuple[Workload, Config | str | None]


def command(jobs: list[Job]) -> list[str]:
    words = (
        json.dumps([dataclasses.astuple(workload), kernel and str(kernel)])
        for workload, kernel in jobs
    )
    return [sys.executable, "-m", "tileattn._bench.child", *words]


def seconds_by_job(output: str) -> dict[int, float]:
    calls = re.findall(r"^job (\d+) took (\S+) s$", output, re.MULTILINE)
    return {int(number): float(seconds) for number, seconds in calls}


def _parse_job(word: str) -> Job:
    (shape, features, name), kernel = json.loads(word)
    hashable: list[Any] = [tuple(each) if isinstance(each, list) else each for each in features]
    return Workload(Shape(*shape), Features(*hashable), name), kernel


@functools.lru_cache(maxsize=1)
def _operands(workload: Workload) -> tuple[Inputs, Arguments]:
    rig = DeviceArrayRig()
    return rig.inputs(workload), arguments_for(workload, rig)


def _main(words: list[str]) -> None:
    for number, (workload, config) in enumerate(map(_parse_job, words)):
        (q, k, v), arguments = _operands(workload)
        attend = dataclasses.replace(DEFAULT, config=config).bind(workload, arguments)
        out = empty_output(q, v)
        _core.synchronize(q.gpu)
        began = time.perf_counter()
        try:
            attend(q, k, v, out=out)
        except ValueError as refusal:
            print(f"job {number} was refused: {refusal}", flush=True)
            continue
        _core.synchronize(q.gpu)
        print(f"job {number} took {time.perf_counter() - began} s", flush=True)


if __name__ == "__main__":
    _main(sys.argv[1:])
