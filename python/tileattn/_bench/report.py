"""Shows results as a table, a workload at a time, and saves them to a file."""

from __future__ import annotations

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tileattn._bench import machine
from tileattn._bench.measure import Result
from tileattn._bench.records import Record, as_csv, as_json
from tileattn._bench.workloads import Workload

FORMATS = ("table", "csv", "json")

_CLIFF = (
    1.25  # the factor by which time may fall, or grow faster than the work, from point to point
)
_COUNTER_COLUMNS = {
    "tensor_pipe_percent": ("tensor pipe", "{:.1f}%"),
    "bank_conflicts": ("bank conflicts", "{:,.0f}"),
    "l2_hit_percent": ("L2 hits", "{:.1f}%"),
}


class Report:
    """The table is always shown as it grows: on stderr if stdout is taken by CSV or JSON."""

    def __init__(self, device: str, form: str | None, path: Path | None) -> None:
        suffix = path.suffix.lower().removeprefix(".") if path else ""
        self._form = form or (suffix if suffix in FORMATS else "table")
        self._path = path
        self._stdout_is_data = self._form != "table" and path is None
        self._origin = {"device": machine.device_name(device), "versions": machine.versions(device)}
        self._lines: list[str] = []
        self.records: list[Record] = []
        self.add([*self._origin.values(), ""])

    def add(self, lines: Iterable[str], records: Iterable[Record] = ()) -> None:
        shown = list(lines)
        self._lines += shown
        self.records += [record | self._origin for record in records]
        if self._path and self.records:
            self._path.write_text(self._text(), encoding="utf-8")
        for line in shown:
            print(line, file=sys.stderr if self._stdout_is_data else sys.stdout, flush=True)

    def close(self) -> None:
        if self._stdout_is_data and self.records:
            print(self._text(), end="")

    def _text(self) -> str:
        if self._form == "table":
            return "\n".join(self._lines) + "\n"
        return as_csv(self.records) if self._form == "csv" else as_json(self.records)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:#.4g} {unit}"


def rate(tflops: float) -> str:
    return f"{tflops:.1f}" if tflops >= 10 else f"{tflops:#.3g}"


def listing(results: list[Result], *, first: bool, with_bandwidth: bool) -> Iterator[str]:
    """A row for each contender of one workload."""
    profiled = any(result.counters for result in results)
    counters = _COUNTER_COLUMNS if profiled else {}
    name_width = max(len(result.contender.name) for result in results)
    speeds = ["TFLOP/s", "KV TB/s"] if with_bandwidth else ["TFLOP/s"]
    widths = [11, *[10] * len(speeds), 10, 9, *(len(title) + 2 for title, _ in counters.values())]

    def row(name: str, cells: list[str], remark: str = "") -> str:
        aligned = "".join(map(str.rjust, cells, widths))
        return f"  {name:<{name_width}}{aligned}  {remark}".rstrip()

    if first:
        titles = [title for title, _ in counters.values()]
        yield row("", ["time", *speeds, "error", "vs peer", *titles])
    yield results[0].workload.title()

    peers = [each.seconds for each in results if each.contender.role == "peer" and each.seconds]
    for result in results:
        if not (result.seconds and result.tflops):
            yield row(result.contender.name, [], _problem(result))
            continue
        cells = [duration(result.seconds), rate(result.tflops)]
        if with_bandwidth:
            cells.append(rate(result.kv_tb_per_s) if result.kv_tb_per_s else "-")
        cells.append(f"{result.error:.1e}")
        cells.append(f"{min(peers) / result.seconds:.2f}x" if peers else "-")
        for name, (_, form) in counters.items():
            cells.append(form.format(result.counters[name]) if name in result.counters else "-")
        yield row(result.contender.name, cells, str(result.kernels.config or ""))
        if result.kernels.symbols:
            yield f"    {result.kernels}"
        if result.note:
            yield f"    {result.note}"


def matrix_row(results: list[Result], name_width: int, *, first: bool) -> Iterator[str]:
    """One workload's TFLOP/s, with a column for each contender."""
    widths = [max(len(result.contender.name), len("skipped")) for result in results]

    def row(name: str, cells: list[str]) -> str:
        return "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])

    if first:
        yield "TFLOP/s by B_r x B_c x warps; * marks the fastest tile"
        yield row("", [result.contender.name for result in results])
    tiles = [result for result in results if result.contender.role == "tile"]
    best = max(tiles, key=lambda result: result.tflops or 0)
    cells = [
        ("*" if result is best else "") + rate(result.tflops) if result.tflops else result.status
        for result in results
    ]
    own = (str(each.kernels) for each in results if each.contender.role == "tileattn")
    yield "  ".join([row(results[0].workload.name, cells), *own]).rstrip()


def series_tables(results: list[Result]) -> Iterator[str]:
    """For each series and each choice of tileattn's, every point against the one before it."""
    series: dict[tuple[str, str], list[tuple[Workload, float]]] = defaultdict(list)
    peers: dict[Workload, list[float]] = defaultdict(list)
    for result in results:
        if result.seconds and result.contender.role == "peer":
            peers[result.workload].append(result.seconds)
        elif result.seconds and result.contender.role == "tileattn" and result.workload.series:
            point = result.workload, result.seconds
            series[result.workload.series, result.contender.name].append(point)

    def row(*cells: str, remark: str = "") -> str:
        return f"{''.join(map(str.rjust, cells, (8, 11, 13, 13, 9)))}  {remark}".rstrip()

    for (name, contender), points in series.items():
        yield from ["", f"{name}, {contender}"]
        yield row("size", "time", "vs previous", "FLOP ratio", "vs peer")
        for number, (workload, seconds) in enumerate(points):
            steps, is_cliff = ["-", "-"], False
            if number:
                previous, previous_seconds = points[number - 1]
                growth, work = seconds / previous_seconds, workload.flops / previous.flops
                steps = [f"{growth:.2f}x", f"{work:.2f}x"]
                is_cliff = not 1 / _CLIFF <= growth <= _CLIFF * work
            speed = f"{min(peers[workload]) / seconds:.2f}x" if peers[workload] else "-"
            size = workload.name.rpartition("-")[2]
            yield row(size, duration(seconds), *steps, speed, remark="CLIFF" if is_cliff else "")


def problems(results: list[Result]) -> Iterator[str]:
    for result in results:
        if result.status != "ok":
            yield f"{result.workload.name}, {result.contender.name}: {_problem(result)}"


def geometric_means(results: list[Result]) -> Iterator[str]:
    """Each choice of tileattn's against each peer, over the workloads that both ran."""
    timed = [(result, result.seconds) for result in results if result.seconds]
    ours = [each for each in timed if each[0].contender.role == "tileattn"]
    peers = [each for each in timed if each[0].contender.role == "peer"]
    speedups = defaultdict(list)
    for own, seconds in ours:
        for peer, peer_seconds in peers:
            if peer.workload == own.workload:
                speedups[own.contender.name, peer.contender.name].append(peer_seconds / seconds)
    for (name, peer_name), ratios in speedups.items():
        mean = statistics.geometric_mean(ratios)
        yield f"{name} is {mean:.3f}x as fast as {peer_name} (geometric mean of {len(ratios)})"


def _problem(result: Result) -> str:
    if result.status == "wrong":
        return f"WRONG by {result.error:.1e}: {result.note}"
    return f"{result.status}: {result.note}"
