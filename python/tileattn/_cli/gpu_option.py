"""The option by which a subcommand is told a GPU, which need not be present."""

from __future__ import annotations

import argparse
import contextlib

from tileattn import _core


def add_gpu_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--card",
        help="a product or an architecture, such as A100 or sm_89 "
        "(default: the GPU present, else H100)",
    )


def gpu_from(arguments: argparse.Namespace) -> _core.Gpu:
    if arguments.card is not None:
        return _core.Gpu.known(arguments.card)
    for index in range(_core.gpu_count()):
        with contextlib.suppress(RuntimeError):  # too old for any kernel
            return _core.Gpu.present(index)
    return _core.Gpu.known("H100")
