"""Pictures of records: bars for a suite, steps for the ladder, a heat map for the sweep."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tileattn._bench.records import Record
from tileattn._bench.report import rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Rates = dict[str, dict[str, float]]  # by workload, then by contender
_Roles = dict[str, str]  # by contender

_OWN_COLOURS = ("#1f6fb2", "#6fb1e0", "#123c63", "#3fa9a0", "#8c7bc7")
_PEER_COLOURS = ("#e08a2e", "#8f969e", "#b5493f", "#c9b458")
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.hashsalt": "tileattn",  # the same records give the same file
}


def plot(records: list[Record], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    rates: _Rates = defaultdict(dict)
    roles: _Roles = {}
    all_decodes = all(record.get("kv_tb_per_s") for record in records if record["tflops"])
    for record in records:
        speed = record.get("kv_tb_per_s" if all_decodes else "tflops")
        if isinstance(speed, float) and speed > 0:
            workload, contender = str(record["workload"]), str(record["contender"])
            if rates[workload].setdefault(contender, speed) != speed:
                raise ValueError(f"{contender} has two results on {workload}; plot one run")
            roles[contender] = str(record["role"])
    if not rates:
        raise ValueError("there is nothing to plot: no result was timed")

    draw = _ladder if "rung" in roles.values() else _sweep if "tile" in roles.values() else _bars
    columns = ["device"] if draw is _ladder else ["device", "dtype"]  # its panels name their shapes
    facts = [record.get(column) for column in columns for record in records]
    features = [word for record in records for word in str(record.get("features")).split()]
    facts += [word for word in features if word in ("backward", "deterministic")]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08))
        draw(figure, rates, roles)
        if all_decodes:
            figure.axes[0].set_xlabel("TB/s of K and V")
        figure.suptitle(", ".join(dict.fromkeys(str(fact) for fact in facts if fact)))
        figure.savefig(path, dpi=160, metadata={"Date": None})


def _bars(figure: Figure, rates: _Rates, roles: _Roles) -> None:
    figure.set_size_inches(8, 1.4 + 0.15 * len(rates) * (len(roles) + 1))
    axes = figure.subplots()
    step = len(roles) + 1
    for place, (contender, colour) in enumerate(_colours(roles).items()):
        rows = {n: row[contender] for n, row in enumerate(rates.values()) if contender in row}
        places = [n * step + place for n in rows]
        bars = axes.barh(places, list(rows.values()), 0.92, color=colour, label=contender)
        axes.bar_label(bars, fmt=rate, padding=3, fontsize=7)
    axes.set_yticks(np.arange(len(rates)) * step + (len(roles) - 1) / 2, list(rates))
    axes.set_ylim(len(rates) * step - 1, -1)
    _speed_axis(axes, headroom=0.08)
    figure.legend(loc="outside lower center", ncols=min(len(roles), 5))


def _ladder(figure: Figure, rates: _Rates, roles: _Roles) -> None:
    figure.set_size_inches(8, 0.4 + 3.4 * len(rates))
    panels = figure.subplots(len(rates), squeeze=False)[:, 0]
    for axes, (workload, row) in zip(panels, rates.items(), strict=True):
        steps = {name: tflops for name, tflops in row.items() if roles[name] != "peer"}
        peers = {name: tflops for name, tflops in row.items() if roles[name] == "peer"}
        axes.barh(list(steps), list(steps.values()), 0.68, color=_OWN_COLOURS[0])
        labels = [rate(tflops) for tflops in steps.values()]
        if peers:
            mark = next(iter(peers.values()))
            labels = [f"{rate(tflops)}  ({tflops / mark:.0%})" for tflops in steps.values()]
        column = axes.secondary_yaxis("right")  # where the peer's line crosses no number
        column.set_ticks(range(len(steps)), labels)
        column.tick_params(length=0)
        column.spines[:].set_visible(False)
        for name, tflops in peers.items():
            title = "FlashAttention-2" if name == "torch-fa2" else name
            colour = _colours(roles)[name]
            axes.axvline(tflops, color=colour, ls="--", label=f"{title}: {rate(tflops)}")
        if peers:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(peers), borderaxespad=0)
        axes.set_title(workload, loc="left", fontsize=9)
        axes.invert_yaxis()
        _speed_axis(axes, headroom=0.02)


def _sweep(figure: Figure, rates: _Rates, roles: _Roles) -> None:
    figure.set_size_inches(2.6 + 0.72 * len(roles), 1.7 + 0.34 * len(rates))
    axes = figure.subplots()
    grid = np.array([[row.get(name, np.nan) for name in roles] for row in rates.values()])
    percents = 100 * grid / np.nanmax(grid, axis=1, keepdims=True)
    image = axes.imshow(percents, cmap="Blues", vmin=50, vmax=100, aspect="auto")
    for y, x in np.argwhere(~np.isnan(grid)):
        colour = "white" if percents[y, x] > 80 else "black"
        weight = "bold" if grid[y, x] == np.nanmax(grid[y]) else "normal"
        axes.text(x, y, rate(grid[y, x]), ha="center", va="center", color=colour, weight=weight)
    axes.set_xticks(range(len(roles)), list(roles), fontsize=8)
    axes.set_yticks(range(len(rates)), list(rates))
    axes.set_xlabel("TFLOP/s by B_r x B_c x warps")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(image, label="% of the row's best", extend="min", pad=0.015)


def _colours(roles: _Roles) -> dict[str, str]:
    own = [name for name, role in roles.items() if role != "peer"]
    peers = [name for name, role in roles.items() if role == "peer"]
    return {
        name: palette[number % len(palette)]
        for names, palette in ((own, _OWN_COLOURS), (peers, _PEER_COLOURS))
        for number, name in enumerate(names)
    }


def _speed_axis(axes: Axes, headroom: float) -> None:
    axes.margins(x=headroom)
    axes.set_xlabel("TFLOP/s")
    axes.grid(axis="x")
    axes.tick_params(axis="y", length=0)
