"""The options that subcommands share, and the parsers of their values."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence

from tileattn import _core
from tileattn._ops.shape import Shape

_DTYPES = {
    "fp16": ("float16", "half", "f16"),
    "bf16": ("bfloat16",),
    "fp32": ("float32", "float", "f32"),
    "e4m3": ("fp8", "fp8_e4m3", "float8_e4m3fn", "e4m3fn"),
}


def add_gpu_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        "--card",
        help="a product or an architecture, such as A100 or sm_89, which need not be present "
        "(default: the GPU present, else H100)",
    )


def gpu_from(arguments: argparse.Namespace) -> _core.Gpu:
    if arguments.gpu is not None:
        return _core.Gpu.known(arguments.gpu)
    for index in range(_core.gpu_count()):
        with contextlib.suppress(RuntimeError):  # too old for any kernel
            return _core.Gpu.present(index)
    return _core.Gpu.known("H100")


def add_shape_options(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    group = parser.add_argument_group("shape")
    group.add_argument(
        "--shape",
        type=parse_sizes,
        action="append",
        default=[],
        required=required,
        metavar="B,S,H,D",
        help="batch, queries, heads and head dim, such as 16,4k,16,128; may be repeated",
    )
    group.add_argument("--seq-k", type=parse_size, metavar="N", help="keys (default: S)")
    group.add_argument("--kv-heads", type=parse_size, metavar="N", help="KV heads (default: H)")
    group.add_argument("--dtype", type=parse_dtype, help="fp16, bf16 or e4m3; on the CPU also fp32")
    group.add_argument("--causal", action="store_true", help="with a causal mask")


def shapes_from(
    arguments: argparse.Namespace,
    default_dtype: str = "bf16",
    default_sizes: Sequence[Sequence[int]] = (),
) -> list[Shape]:
    return [
        Shape(
            dtype=arguments.dtype or default_dtype,
            batch=batch,
            seq_q=seq,
            seq_k=arguments.seq_k or seq,
            heads=heads,
            kv_heads=arguments.kv_heads or heads,
            dim=dim,
            causal=arguments.causal,
        )
        for batch, seq, heads, dim in arguments.shape or default_sizes
    ]


def several(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    """An option's type that takes values between commas."""
    return lambda text: [parse(word) for word in re.findall(r"[^\s,;]+", text) or [text]]


def parse_size(text: str, least: int = 1) -> int:
    match = re.fullmatch(r"\s*(\d[\d_]{0,15})([kK]?)\s*", text)
    if match and (size := int(match[1].replace("_", "")) * (1024 if match[2] else 1)) >= least:
        return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512 or 4k")


def parse_sizes(text: str) -> tuple[int, ...]:
    words = re.findall(r"[^\s,;xX×*()\[\]]+", text.strip().removeprefix("torch.Size"))
    if len(words) != 4:
        raise argparse.ArgumentTypeError(
            f"{text!r} has {len(words)} sizes, but a shape has 4: batch,seq,heads,dim"
        )
    return tuple(map(parse_size, words))


def parse_dtype(text: str) -> str:
    word = text.strip().lower().removeprefix("torch.")
    for name, spellings in _DTYPES.items():
        if word == name or word in spellings:
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not fp16, bf16, fp32 or e4m3")
