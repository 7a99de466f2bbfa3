"""``tileattn tune``."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections import Counter

from tileattn import _core
from tileattn._cli.options import add_shape_options, parse_size, shapes_from
from tileattn._ops.tune import Trial, tune

SUMMARY = "find the fastest kernel for a shape on this GPU, and save it for later calls"

_OUTCOMES = {
    "timed": "timed",
    "cannot_run": "cannot run on this GPU",
    "spills": "spill heavily",
    "wrong": "wrong",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser, required=True)
    candidates = parser.add_mutually_exclusive_group()
    candidates.add_argument(
        "--space",
        choices=[space.name for space in _core.Space],
        help="default: hopper on a Hopper GPU, else full",
    )
    candidates.add_argument("--config", action="append", help="try this one; may be repeated")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU's index")
    parser.add_argument("--top", type=parse_size, default=5, metavar="N", help="how many to show")
    parser.add_argument("--no-save", action="store_true", help="leave the tuning table as it is")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    shapes = shapes_from(arguments)
    for shape in shapes:
        shape.on_gpu()  # a bad last shape should not show only after the others' minutes
    for shape in shapes:
        trials = tune(
            (shape.batch, shape.seq_q, shape.heads, shape.dim),
            dtype=shape.dtype,
            causal=shape.causal,
            seq_k=shape.seq_k,
            kv_heads=shape.kv_heads,
            space=arguments.config or arguments.space,
            device=arguments.device,
            save=not arguments.no_save,
        )
        print(f"{shape} on the {_core.Gpu.present(arguments.device).name}")
        print(textwrap.indent(_ranking(trials, arguments.top), "  "), flush=True)
        if not arguments.no_save:
            print(f"  saved to {os.fsdecode(_core.tuning_table_path() or b'')}", flush=True)
    return 0


def _ranking(trials: list[Trial], top: int) -> str:
    lines = [f"{'µs':>10} {'TFLOP/s':>8}  config"]
    for trial in trials[:top]:
        if trial.seconds is not None:
            lines.append(f"{trial.seconds * 1e6:10.1f} {trial.tflops:8.1f}  {trial.config}")
    counts = Counter(trial.outcome for trial in trials)
    lines.append(", ".join(f"{count} {_OUTCOMES[outcome]}" for outcome, count in counts.items()))
    wrong = [trial.config for trial in trials if trial.outcome == "wrong"]
    return "\n".join(lines + [f"wrong result, please report it: {config}" for config in wrong])
