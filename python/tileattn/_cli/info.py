"""``tileattn info``."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable
from functools import partial

from tileattn import _core
from tileattn._cli.options import add_gpu_option, add_shape_options, gpu_from, shapes_from
from tileattn._ops.shape import Shape

SUMMARY = "show the GPUs, driver, compiler and cache, and the kernels that a shape would get"

_TYPICAL_SIZES = [(16, 512, 16, 64), (16, 4096, 16, 128)]


def configure(parser: argparse.ArgumentParser) -> None:
    add_gpu_option(parser)
    add_shape_options(parser)
    parser.add_argument(
        "--features",
        default="",
        metavar="WORDS",
        help="the calls' features, as for precompile: varlen+window",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    gpu = gpu_from(arguments)
    if arguments.features:
        _check_features(arguments.features)
    _show("tileattn", lambda: f"{_core.version} on Python {platform.python_version()}")
    _show("CPU", _describe_cpu)
    if _core.gpu_count() == 0:
        _show("GPUs", lambda: "none")
    for index in range(_core.gpu_count()):
        _show(f"GPU {index}", partial(_describe_gpu, index))
    _show("driver", _core.describe_driver)
    _show("compiler", partial(_core.describe_compiler, gpu.architecture))
    _show("cache", _describe_cache)
    _show("tuning", _describe_tuning_table)

    print(f"\nKernels on the {gpu.name} ({gpu.architecture})")
    arguments.shape = arguments.shape or _TYPICAL_SIZES
    for shape in shapes_from(arguments):
        print(f"  {shape}")
        words = arguments.features
        for title, features, backward in [
            ("forward", words, False),
            ("backward", words, True),
            ("paged", f"paged+{words}", False),
        ]:
            _show(f"    {title}", partial(_describe_plan, shape, gpu, features, backward), width=14)
    return 0


def _check_features(words: str) -> None:
    """The Ampere family runs every feature, so only a mistake in the words is refused."""
    shape = Shape("bf16", batch=1, seq_q=64, seq_k=64, heads=1, kv_heads=1, dim=64, causal=False)
    _core.plan_for(shape.on_gpu(), _core.Gpu.known("A100"), "ampere", words)


def _show(title: str, describe: Callable[[], str], width: int = 10) -> None:
    text = _or_reason(describe).replace("\n", "\n" + " " * width)
    print(f"{title:<{width}}{text}")


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        return f"unavailable: {error}"


def _describe_cpu() -> str:
    return (
        f"{platform.machine()}, {_core.cpu_instruction_set()}, {_core.cpu_thread_count()} threads"
    )


def _describe_gpu(index: int) -> str:
    gpu = _core.Gpu.present(index)
    return (
        f"{gpu.name}, {gpu.architecture}, {gpu.sm_count} SMs, {gpu.l2_bytes >> 20} MiB of L2, "
        f"{gpu.shared_bytes_per_cta >> 10} KiB of shared memory a block"
    )


def _describe_cache() -> str:
    folder, entries, size, obstacle = _core.cache_usage()
    usage = f"{folder}, {entries} {'entry' if entries == 1 else 'entries'}, {size / 2**20:.1f} MiB"
    return f"{usage}\ncannot be written: {obstacle}" if obstacle else usage


def _describe_tuning_table() -> str:
    path = _core.tuning_table_path()
    if path is None:
        return "no table: there is no home folder, and TILEATTN_TUNING_TABLE is not set"
    entries, complaints = _core.tuning_table_contents(path)
    summary = f"{os.fsdecode(path)}, {entries} {'entry' if entries == 1 else 'entries'}"
    return "\n".join([summary, *complaints[:10]])


def _describe_plan(shape: Shape, gpu: _core.Gpu, features: str, backward: bool) -> str:
    plan = _core.plan_for(shape.on_gpu(), gpu, features=features, backward=backward)
    choice = [f"{plan.config}, chosen by {plan.origin}"] if plan.config else []
    return "\n".join(choice + plan.kernels)
