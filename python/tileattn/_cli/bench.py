"""``tileattn bench``."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from tileattn import Config, _core
from tileattn._bench import contenders, machine
from tileattn._bench.compare import Lineup, compare
from tileattn._bench.contenders import Contender
from tileattn._bench.overheads import FIRST_CALL_SIZES, report_overheads
from tileattn._bench.peers import BIAS_PEER, PEERS, choose_peers
from tileattn._bench.plots import plot
from tileattn._bench.records import read_records
from tileattn._bench.report import FORMATS, Report
from tileattn._bench.suites import (
    FP8_SUITES,
    LADDER_SIZES,
    MIXED_SUITES,
    QUICK_SIZES,
    SUITES,
    matching,
    suite_workloads,
)
from tileattn._bench.workloads import Features, Window, Workload
from tileattn._cli.options import add_shape_options, parse_size, shapes_from
from tileattn._ops.shape import Shape

SUMMARY = "check attention against float64 and time it, beside the peers that are installed"

_GPU_SUITES = [suite for suite in SUITES if suite not in ("cpu", *FP8_SUITES)]
_SERVING_SUITES = ("decode", "serving", "fp8-cache", "latent", "top-k")
_GPU_OPTIONS = ("ladder", "sweep", "overheads", "ncu", "config")
_CACHELESS_OPTIONS = ("backward", "ladder", "sweep", "overheads", "ncu")
_16_BIT_OPTIONS = ("backward", "ladder", "sweep")
_FEATURE_OPTIONS = ("dim_v", "window", "softcap", "alibi", "sinks", "fp8")
_SHAPE_OPTIONS = ("causal", "seq_k", "kv_heads", *_FEATURE_OPTIONS)
_TIMING_OPTIONS = ("shape", "suite", "only", "list", "peers", "plot", "saved", "backward")
# The options that would have no effect beside each of these.
_EXCLUDED = {
    "accuracy": (*_TIMING_OPTIONS, *_SHAPE_OPTIONS, "ladder", "sweep", "overheads", "ncu"),
    "overheads": ("ncu", "config", "peers", "plot"),
    "saved": ("shape", "suite", "only", "list", "peers", "format", "output", *_GPU_OPTIONS),
    "backward": ("ladder", "sweep", "overheads", "ncu", "saved"),
    "batch_invariant": (*_CACHELESS_OPTIONS, "saved"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--device",
        choices=["cpu", "cuda"],
        help="default: cuda for a GPU suite or if there is a GPU",
    )
    add("--backward", action="store_true", help="time the gradients instead; needs PyTorch")
    add("--deterministic", action="store_true", help="with the same bits on every run")
    add_shape_options(parser)

    add = parser.add_argument_group("features of those shapes").add_argument
    add("--dim-v", type=parse_size, metavar="N", help="the values' head dim (default: D)")
    add("--window", type=_parse_window, metavar="LEFT,RIGHT", help="such as 1023,0 or none,64")
    add("--softcap", type=_parse_softcap, metavar="X", help="cap the scores, such as at 50")
    add("--alibi", action="store_true", help="with ALiBi slopes")
    add("--sinks", action="store_true", help="with a sink for each head")
    add("--fp8", choices=["kv", "qkv"], help="the inputs that are e4m3")

    add = parser.add_argument_group("suites").add_argument
    suites = [*SUITES, "random"]
    add("--suite", choices=suites, nargs="+", action="extend", help="built-in workloads")
    add("--seed", type=_parse_seed, metavar="N", help="of the suite random (default: 0)")
    add("--only", nargs="+", action="extend", metavar="PATTERN", help="such as 'd128-causal-*'")
    add("--list", action="store_true", help="print the workloads and time nothing")

    add = parser.add_argument_group("contenders").add_argument
    peers = f"of {', '.join(PEERS)}; or none (default: all that are installed)"
    add("--peers", type=_parse_peers, metavar="A,B", help=peers)
    add("--config", type=_parse_config, action="append", help="add a config or a family")
    add("--batch-invariant", action="store_true", help="add tileattn with batch_invariant=True")

    add = parser.add_argument_group("accuracy").add_argument
    add("--accuracy", action="store_true", help="errors on hard inputs, beside PyTorch's")
    add("--model", metavar="NAME", help="also on the q, k and v of this model of transformers")

    studies = parser.add_argument_group("studies of the GPU kernels")
    add = studies.add_mutually_exclusive_group().add_argument
    add("--ladder", action="store_true", help="what each optimisation buys")
    add("--sweep", action="store_true", help="every tile shape: B_r x B_c x warps")
    add("--overheads", action="store_true", help="a call's host time, and a kernel's first call")
    studies.add_argument("--ncu", action="store_true", help="add counters from Nsight Compute")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=FORMATS, help="default: by the suffix of --output, or table")
    add("--output", type=Path, metavar="FILE", help="save the results as they come")
    add("--plot", type=Path, metavar="FILE", help="draw them, as .png or .svg")
    add("--saved", type=Path, metavar="FILE", help="plot this CSV or JSON and time nothing")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    _refuse_conflicts(arguments)
    if arguments.plot:
        _require_plottable(arguments.plot)
    if arguments.output:
        _require_writable("--output", arguments.output)
    if arguments.saved:
        plot(read_records(arguments.saved), arguments.plot)
        return 0

    device = _device_from(arguments)
    if arguments.accuracy:
        return _run_accuracy(arguments, device)
    workloads = _workloads_from(arguments, device)
    if arguments.list:
        width = max(len(workload.name) for workload in workloads)
        print("\n".join(each.title(width) for each in workloads))
        return 0

    if arguments.backward and not machine.torch_runs_on(device):
        raise RuntimeError(f"--backward needs a PyTorch that can use the device {device}")
    report = Report(device, arguments.format, arguments.output)
    failures = []
    try:
        if arguments.overheads:
            report_overheads(workloads, report)
        else:
            lineup = _lineup(arguments, workloads, device)
            failures = compare(lineup, device, report, sweep=arguments.sweep, ncu=arguments.ncu)
    except KeyboardInterrupt:
        print("tileattn: interrupted; the results so far are kept", file=sys.stderr)
        raise
    except MemoryError as error:
        raise RuntimeError("the workload does not fit in memory") from error
    finally:
        report.close()

    for failure in failures:
        print(f"tileattn: {failure}", file=sys.stderr)
    if arguments.plot:
        plot(report.records, arguments.plot)
    return 1 if failures else 0


def _run_accuracy(arguments: argparse.Namespace, device: str) -> int:
    if not machine.torch_runs_on(device):
        raise RuntimeError(f"--accuracy needs a PyTorch that can use the device {device}")
    if len(configs := arguments.config or [None]) > 1:
        raise ValueError("--accuracy takes one --config")
    from tileattn._bench.accuracy import report_accuracy

    options = {"config": configs[0], "batch_invariant": arguments.batch_invariant}
    dtypes = [arguments.dtype] if arguments.dtype else ["bf16", "fp16"]
    with contextlib.closing(Report(device, arguments.format, arguments.output)) as report:
        report_accuracy(report, device, dtypes, arguments.model, options)
    return 0


def _lineup(arguments: argparse.Namespace, workloads: list[Workload], device: str) -> Lineup:
    usual = ["torch-fa2"] if arguments.ladder or arguments.sweep else list(PEERS)
    configs = contenders.chosen(arguments.config or [])
    available = choose_peers(arguments.peers, usual, device)

    def peers(workload: Workload) -> list[Contender]:
        takes_all = arguments.peers or workload.features.learned
        return [Contender(name, "peer") for name in available if takes_all or name != BIAS_PEER]

    def own(workload: Workload) -> list[Contender]:
        if arguments.ladder:
            return contenders.rungs(workload.shape)
        if arguments.batch_invariant:
            return [contenders.DEFAULT, contenders.BATCH_INVARIANT]
        return [*(contenders.tiles(workload.shape) if arguments.sweep else []), contenders.DEFAULT]

    return {workload: own(workload) + configs + peers(workload) for workload in workloads}


def _refuse_conflicts(arguments: argparse.Namespace) -> None:
    for option, excluded in _EXCLUDED.items():
        if getattr(arguments, option) and (other := _first_given(arguments, *excluded)):
            raise ValueError(f"{_first_given(arguments, option)} cannot be combined with {other}")
    if arguments.saved and not arguments.plot:
        raise ValueError("--saved needs --plot FILE, to say where the picture goes")
    if arguments.deterministic and not arguments.backward:
        raise ValueError("--deterministic needs --backward; the forward always is")
    if _named_dtype(arguments) == "e4m3" and (arguments.accuracy or arguments.fp8 == "kv"):
        other = "--accuracy" if arguments.accuracy else "--fp8 kv"
        raise ValueError(f"the dtype e4m3 cannot be combined with {other}, which has wider queries")
    if arguments.model and not arguments.accuracy:
        raise ValueError("--model needs --accuracy; no timing uses a model")
    if arguments.seed is not None and "random" not in (arguments.suite or []):
        raise ValueError("--seed needs --suite random; no other workload depends on it")


def _require_plottable(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"--plot {path} must end in .png or .svg")
    _require_writable("--plot", path)
    if not machine.is_installed("matplotlib"):
        raise RuntimeError("--plot needs matplotlib: pip install 'tileattn[plot]'")


def _require_writable(option: str, path: Path) -> None:
    """So that a mistyped path costs no measurement."""
    if path.is_dir():
        raise ValueError(f"{option} {path} is a folder, but it must be a file")
    if not path.parent.is_dir():
        raise ValueError(f"{option} {path} cannot be written: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{option} {path} cannot be written: permission denied")


def _device_from(arguments: argparse.Namespace) -> str:
    option = _first_given(arguments, *_GPU_OPTIONS)
    if option and arguments.device == "cpu":
        raise ValueError(f"{option} is about the GPU kernels, but --device is cpu")
    if arguments.device:
        return str(arguments.device)
    if option or set(_suites(arguments)) - {"cpu"}:
        return "cuda"
    return "cuda" if _core.gpu_count() and not arguments.suite else "cpu"


def _named_dtype(arguments: argparse.Namespace) -> str | None:
    configs = [config for config in arguments.config or [] if isinstance(config, Config)]
    return arguments.dtype or (configs[0].dtype if configs else None)


def _workloads_from(arguments: argparse.Namespace, device: str) -> list[Workload]:
    dtype = _named_dtype(arguments)
    if all_e4m3 := dtype == "e4m3":
        dtype = "bf16"  # a workload's is that of its output
    usual_dtype = "fp32" if device == "cpu" else "fp16" if arguments.ladder else "bf16"
    if arguments.fp8 == "qkv":
        usual_dtype = "bf16"

    suites, sizes, masks = _suites(arguments), arguments.shape, [arguments.causal]
    if suites and not sizes and (option := _first_given(arguments, *_SHAPE_OPTIONS)):
        raise ValueError(f"{option} does not apply to a suite; give --shape too")
    if not suites and not sizes:
        if arguments.ladder or arguments.overheads:
            sizes = [LADDER_SIZES if arguments.ladder else FIRST_CALL_SIZES]
        else:
            sizes, masks = QUICK_SIZES[device], [arguments.causal, True]

    workloads = suite_workloads(suites, dtype, arguments.seed or 0)
    if arguments.only:
        workloads = matching(workloads, arguments.only)
    if _first_given(arguments, *_CACHELESS_OPTIONS):
        # If nothing would be left, the refusal below says why.
        workloads = [each for each in workloads if not _is_optional_cache(each)] or workloads
    shapes = [
        replace(shape, causal=causal, dtype=dtype or usual_dtype)
        for shape in shapes_from(arguments, default_sizes=sizes)
        for causal in masks
    ]
    features = Features(**{name: getattr(arguments, name) for name in _FEATURE_OPTIONS})
    workloads += [Workload(shape, _needed(features, shape)) for shape in dict.fromkeys(shapes)]
    if not workloads:
        raise ValueError(f"the cpu suite has no {dtype} workload; it has fp32 and bf16")
    if all_e4m3:
        workloads = [
            replace(each, features=replace(each.features, fp8="qkv")) for each in workloads
        ]
    _refuse_cache_conflicts(arguments, workloads)
    _refuse_fp8_conflicts(arguments, workloads)

    for shape in (workload.shape for workload in workloads):
        if shape.heads % shape.kv_heads:
            raise ValueError(f"--kv-heads {shape.kv_heads} must divide the {shape.heads} heads")
        if device == "cuda" and not arguments.list:
            shape.on_gpu()
    mode = {"backward": arguments.backward, "deterministic": arguments.deterministic}
    return [replace(each, features=replace(each.features, **mode)) for each in workloads]


def _is_optional_cache(workload: Workload) -> bool:
    return bool(workload.features.page_size) and workload.name.partition("/")[0] in MIXED_SUITES


def _refuse_cache_conflicts(arguments: argparse.Namespace, workloads: list[Workload]) -> None:
    if not (option := _first_given(arguments, *_CACHELESS_OPTIONS)):
        return
    if cached := [workload.name for workload in workloads if workload.features.page_size]:
        reason = ", and that is for inference only" if arguments.backward else ""
        raise ValueError(f"{option} does not apply to {cached[0]}: it has a KV cache{reason}")
    if sparse := [workload.name for workload in workloads if workload.features.top_k]:
        raise ValueError(f"{option} does not apply to {sparse[0]}: it has key_indices")


def _refuse_fp8_conflicts(arguments: argparse.Namespace, workloads: list[Workload]) -> None:
    for each in workloads:
        if each.features.fp8 and (option := _first_given(arguments, *_16_BIT_OPTIONS)):
            raise ValueError(f"{option} does not apply to {each.name}: it has e4m3 inputs")
        if each.features.fp8 == "qkv" and each.shape.dtype != "bf16":
            raise ValueError(
                f"the dtype {each.shape.dtype} does not apply to {each.name}: "
                "its inputs are e4m3, and its output is bf16"
            )


def _needed(features: Features, shape: Shape) -> Features:
    """No peer is to sit out for a dim_v that changes nothing."""
    return replace(features, dim_v=None) if features.dim_v == shape.dim else features


def _suites(arguments: argparse.Namespace) -> list[str]:
    if arguments.suite:
        return list(arguments.suite)
    if arguments.only:
        # The FP8 suites repeat names of the others, so a pattern must ask for them.
        wants_fp8 = any(each.strip().lower().startswith("fp8") for each in arguments.only)
        usual = ["cpu"] if arguments.device == "cpu" else _GPU_SUITES
        return [*usual, *(FP8_SUITES if wants_fp8 else ())]
    if arguments.shape or arguments.ladder or arguments.overheads:
        return []
    if arguments.sweep:
        return ["classic"]
    unfit = [*_SERVING_SUITES] if _first_given(arguments, *_CACHELESS_OPTIONS) else []
    if arguments.backward or _named_dtype(arguments) in ("fp16", "fp32"):
        unfit.append("fp8-forward")
    return [suite for suite in SUITES if suite not in unfit] if arguments.list else []


def _first_given(arguments: argparse.Namespace, *options: str) -> str | None:
    given = (option for option in options if getattr(arguments, option))
    return next((f"--{option.replace('_', '-')}" for option in given), None)


def _parse_seed(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,20}\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _parse_window(text: str) -> Window:
    sides = re.fullmatch(r"\(?(\d{1,10}|none),(\d{1,10}|none)\)?", "".join(text.lower().split()))
    if not sides:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not LEFT,RIGHT, each a number of keys from 0 up, or none for no bound"
        )
    left, right = (None if side == "none" else int(side) for side in sides.groups())
    return left, right


def _parse_softcap(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (softcap := float(text)) < math.inf:
            return softcap
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _parse_peers(text: str) -> list[str]:
    names = dict.fromkeys(re.findall(r"[^\s,]+", text.lower().replace("_", "-")))
    for name in names:
        if name not in (*PEERS, "none"):
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS)} or none")
    return [name for name in names if name != "none"]


def _parse_config(text: str) -> Config | str:
    """A plain word is a family's name, which the library checks at the first workload."""
    try:
        return text.strip().lower() if text.strip().isalpha() else Config.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
