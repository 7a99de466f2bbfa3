"""Results as text, a workload at a time."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator

from tileattn._bench.measure import Result

_COUNTER_COLUMNS = {
    "tensor_pipe_percent": ("tensor pipe", "{:.1f}%"),
    "bank_conflicts": ("bank conflicts", "{:,.0f}"),
    "l2_hit_percent": ("L2 hits", "{:.1f}%"),
}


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
            yield row(result.contender.name, [], _trouble(result))
            continue
        cells = [duration(result.seconds), rate(result.tflops)]
        if with_bandwidth:
            cells.append(rate(result.kv_tb_per_s) if result.kv_tb_per_s else "-")
        cells.append(f"{result.error:.1e}")
        cells.append(f"{min(peers) / result.seconds:.2f}x" if peers else "-")
        for name, (_, form) in counters.items():
            cells.append(form.format(result.counters[name]) if name in result.counters else "-")
        yield row(result.contender.name, cells, result.config)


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
    yield row(results[0].workload.name, cells)


def troubles(results: list[Result]) -> Iterator[str]:
    for result in results:
        if result.status != "ok":
            yield f"{result.workload.name}, {result.contender.name}: {_trouble(result)}"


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


def _trouble(result: Result) -> str:
    if result.status == "wrong":
        return f"WRONG by {result.error:.1e}: {result.note}"
    return f"{result.status}: {result.note}"
