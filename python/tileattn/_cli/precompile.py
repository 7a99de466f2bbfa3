"""``tileattn precompile``."""

from __future__ import annotations

import argparse

from tileattn._cli.options import parse_dtype, parse_size, several
from tileattn._ops.precompile import precompile

SUMMARY = "fill a kernel cache ahead of time; needs no GPU"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "architectures",
        nargs="+",
        type=lambda text: text.split(","),
        metavar="ARCHITECTURE",
        help="such as sm_80, 9.0 or H100",
    )
    parser.add_argument("--folder", help="the cache to fill (default: the one that calls read)")
    parser.add_argument(
        "--features",
        action="append",
        metavar="WORD+...",
        help="also compile this combination of window, softcap, alibi, sinks, bias, fp32_bias, "
        "mask, key_mask, key_range, varlen, dropout, paged, key_starts, batch_invariant, "
        "key_indices, fp8_kv and max_scores; may be repeated",
    )
    parser.add_argument("--backward", action="store_true", help="also compile the backward pass")
    filters = parser.add_argument_group("filters", "Without any, an architecture takes minutes.")
    filters.add_argument("--dtype", type=parse_dtype, help="fp16, bf16 or e4m3")
    filters.add_argument(
        "--head-dims", type=several(parse_size), action="extend", metavar="D,...", help="as 64,128"
    )
    filters.add_argument(
        "--causal", action=argparse.BooleanOptionalAction, help="only with a mask, or only without"
    )
    filters.add_argument(
        "--config", action="append", help="in place of the library's choices; may be repeated"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    result = precompile(
        [name for names in arguments.architectures for name in names],
        arguments.folder,
        dtype=arguments.dtype,
        head_dims=arguments.head_dims,
        causal=arguments.causal,
        configs=arguments.config,
        features=arguments.features,
        backward=arguments.backward,
    )
    counts = f"{result.compiled} compiled, {result.kernels - result.compiled} already there"
    print(f"{result.kernels} kernels in {result.folder}: {counts}")
    return 0
