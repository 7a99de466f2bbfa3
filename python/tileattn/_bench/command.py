"""``tileattn bench``, from its options to its exit status."""

from __future__ import annotations

import argparse
import sys

from tileattn._bench import contenders, machine, ncu, options, plots, tables
from tileattn._bench.contenders import Contender
from tileattn._bench.measure import Result, measure
from tileattn._bench.overheads import report_overheads
from tileattn._bench.peers import PEERS, choose_peers
from tileattn._bench.records import record_of
from tileattn._bench.report import Report, require_writable
from tileattn._bench.saved import read_records
from tileattn._bench.workloads import Workload

SUMMARY = "check attention against float64 and time it, beside the peers that are installed"

_Plan = dict[Workload, list[Contender]]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options.refuse_conflicts(arguments)
    if arguments.plot:
        plots.require_plottable(arguments.plot)
    if arguments.output:
        require_writable("--output", arguments.output)
    if arguments.saved:
        plots.plot(read_records(arguments.saved), arguments.plot)
        return 0

    device = options.device_from(arguments)
    workloads = options.workloads_from(arguments, device)
    if arguments.list:
        width = max(len(workload.name) for workload in workloads)
        print("\n".join(each.title(width) for each in workloads))
        return 0

    if arguments.backward and not machine.torch_runs_on(device):
        raise RuntimeError(f"--backward needs a PyTorch that can use the device {device}")
    report = Report(device, arguments.format, arguments.output)
    problems = []
    try:
        if arguments.overheads:
            report_overheads(workloads, report)
        else:
            problems = _compare(arguments, _plan(arguments, workloads, device), device, report)
    except KeyboardInterrupt:
        print("tileattn: interrupted; the results so far are kept", file=sys.stderr)
        raise
    except MemoryError as error:
        raise RuntimeError("the workload does not fit in memory") from error
    finally:
        report.close()

    for problem in problems:
        print(f"tileattn: {problem}", file=sys.stderr)
    if arguments.plot:
        plots.plot(report.records, arguments.plot)
    return 1 if problems else 0


def _plan(arguments: argparse.Namespace, workloads: list[Workload], device: str) -> _Plan:
    usual = ["torch-fa2"] if arguments.ladder or arguments.sweep else list(PEERS)
    others = contenders.chosen(arguments.config or [])
    others += [Contender(name, "peer") for name in choose_peers(arguments.peers, usual, device)]

    def own(workload: Workload) -> list[Contender]:
        if arguments.ladder:
            return contenders.rungs(workload.shape)
        if arguments.batch_invariant and workload.features.page_size:
            return [contenders.DEFAULT, contenders.BATCH_INVARIANT]
        return [*(contenders.tiles(workload.shape) if arguments.sweep else []), contenders.DEFAULT]

    return {workload: own(workload) + others for workload in workloads}


def _compare(arguments: argparse.Namespace, plan: _Plan, device: str, report: Report) -> list[str]:
    """Reports each workload as it ends. Returns the reasons for the run to fail."""
    for workload, entrants in plan.items():
        if not workload.features.names:  # only plain kernels can be compiled from a shape
            contenders.compile_together(workload.shape, entrants)
    counters, problems = _profile(plan) if arguments.ncu else ({}, [])
    rig = machine.rig_for(device)
    as_matrix = arguments.sweep and not counters
    name_width = max(len(workload.name) for workload in plan)
    with_bandwidth = any(workload.kv_bytes for workload in plan)

    results: list[Result] = []
    for workload, entrants in plan.items():
        new = measure(workload, entrants, rig)
        for result in new:
            result.counters = counters.get((workload, result.contender), {})
        if as_matrix:
            lines = tables.matrix_row(new, name_width, first=not results)
        else:
            lines = tables.listing(new, first=not results, with_bandwidth=with_bandwidth)
        report.add(lines, [record_of(result, profiled=bool(counters)) for result in new])
        results += new

    ending = [*(tables.troubles(results) if as_matrix else []), *tables.geometric_means(results)]
    report.add(["", *ending] if ending else [])
    return problems + _own_problems(results)


def _profile(plan: _Plan) -> tuple[dict[tuple[Workload, Contender], ncu.Counters], list[str]]:
    """A profiler that fails is a problem, but no reason to go without the times."""
    program = ncu.find_ncu()
    rows = [(workload, each) for workload in plan for each in plan[workload] if each.role != "peer"]
    try:
        counters = ncu.profile(program, [(workload, each.config) for workload, each in rows])
    except RuntimeError as error:
        return {}, [str(error)]
    return dict(zip(rows, counters, strict=True)), []


def _own_problems(results: list[Result]) -> list[str]:
    """A config need not fit every workload, nor a tile the GPU, but what was named must run."""
    ours = [result for result in results if result.contender.role != "peer"]
    tried = {result.contender.name for result in ours if result.status != "skipped"}
    never_ran = [
        result
        for result in ours
        if result.contender.role != "tile" and result.contender.name not in tried
    ]
    faulty = [result for result in ours if result.status in ("wrong", "failed")]
    return list(tables.troubles(faulty + never_ran))
