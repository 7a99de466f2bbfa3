"""Runs a comparison, from the contenders of each workload to the report."""

from __future__ import annotations

from tileattn._bench import child, machine
from tileattn._bench.contenders import Contender, compile_together
from tileattn._bench.measure import Result, measure
from tileattn._bench.records import record_of
from tileattn._bench.report import (
    Report,
    geometric_means,
    listing,
    matrix_row,
    problems,
    series_tables,
)
from tileattn._bench.workloads import Workload

Lineup = dict[Workload, list[Contender]]


def compare(lineup: Lineup, device: str, report: Report, *, sweep: bool, ncu: bool) -> list[str]:
    """Reports each workload as it ends. Returns the reasons for the run to fail."""
    for workload, contenders in lineup.items():
        if not workload.features.names:  # only plain kernels can be compiled from a shape
            compile_together(workload.shape, contenders)
    counters, failures = _profile(lineup) if ncu else ({}, [])
    harness = machine.harness_for(device)
    as_matrix = sweep and not counters
    name_width = max(len(workload.name) for workload in lineup)
    with_bandwidth = any(workload.kv_bytes for workload in lineup)

    results: list[Result] = []
    for workload, contenders in lineup.items():
        new = measure(workload, contenders, harness)
        for result in new:
            result.counters = counters.get((workload, result.contender), {})
        if as_matrix:
            lines = matrix_row(new, name_width, first=not results)
        else:
            lines = listing(new, first=not results, with_bandwidth=with_bandwidth)
        report.add(lines, [record_of(result, profiled=bool(counters)) for result in new])
        results += new

    report.add(series_tables(results))
    ending = [*(problems(results) if as_matrix else []), *geometric_means(results)]
    report.add(["", *ending] if ending else [])
    return failures + _own_failures(results)


def _profile(lineup: Lineup) -> tuple[dict[child.Call, child.Counters], list[str]]:
    """A profiler that fails is a failure of the run, but no reason to go without the times."""
    ncu = child.find_ncu()
    calls = [(each, own) for each in lineup for own in lineup[each] if own.role != "peer"]
    try:
        return child.profile(ncu, calls), []
    except RuntimeError as error:
        return {}, [str(error)]


def _own_failures(results: list[Result]) -> list[str]:
    """A config need not fit every workload, nor a tile the GPU, but what was named must run."""
    ours = [result for result in results if result.contender.role != "peer"]
    tried = {result.contender.name for result in ours if result.status != "skipped"}
    never_ran = [
        result
        for result in ours
        if result.contender.role != "tile" and result.contender.name not in tried
    ]
    faulty = [result for result in ours if result.status in ("wrong", "failed")]
    return list(problems(faulty + never_ran))
