"""The built-in workloads of the benchmark."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tileattn._bench.workloads import Features, Workload, self_attention
from tileattn._ops.shape import Shape


def _on_a_context(
    batch: int,
    seq_q: int,
    seq_k: int,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    **features: Any,
) -> Workload:
    """The last tokens of causal sequences, by default with the heads of Llama 3 8B."""
    shape = Shape("bf16", batch, seq_q, seq_k, heads, kv_heads, dim, causal=True)
    return Workload(shape, Features(**features))


def _on_a_cache(*sizes: int, page_size: int = 16, **features: Any) -> Workload:
    return _on_a_context(*sizes, page_size=page_size, **features)


def _latent(batch: int, seq_q: int, seq_k: int, heads: int, **features: Any) -> Workload:
    """Absorbed MLA, with the head dims of DeepSeek-V3."""
    sizes = batch, seq_q, seq_k, heads, 1, 576
    return _on_a_cache(*sizes, page_size=64, dim_v=512, latent=True, **features)


def _top_k(seq_q: int, seq_k: int, heads: int, dim: int, top_k: int) -> Workload:
    shape = Shape("bf16", 1, seq_q, seq_k, heads, 1, dim, causal=False)
    return Workload(shape, Features(dim_v=512, latent=True, top_k=top_k))


def _packed(lengths: tuple[int, ...], heads: int = 32, kv_heads: int = 8) -> Workload:
    return _on_a_context(1, sum(lengths), sum(lengths), heads, kv_heads, packed=lengths)


def _series(name: str, sizes: Iterable[int], at: Callable[[int], Workload]) -> dict[str, Workload]:
    return {f"{name}-{size}": replace(at(size), series=name) for size in sizes}


_MASKS = {"none": False, "causal": True}
_DOCUMENTS = (37, 5210, 812, 96, 2048, 311, 1, 1530, 64, 2900, 450, 129, 1024, 700, 73, 999)
_REQUESTS = (65536, 300, 1200, 40, 8000, 512, 2500, 17, 900, 20000, 128, 3100, 640, 77, 1500, 4096)
_SCORE_MODIFIERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "softcap": {"softcap": 50.0},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
}
_CONTEXT = 32768
# A cliff is most likely just past a power of two, where a tile is full.
_QUERY_COUNTS = (1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 512, 1024, 2048, 4096)
_GROUP_SIZES = (1, 2, 4, 6, 8, 12, 16, 32, 48)
_PAGE_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_RANDOM_ROUNDS = 4

SUITES = {
    "classic": {
        f"s{seq}": self_attention(min(16, 65536 // seq), seq, 16, 128)
        for seq in (512, 1024, 2048, 4096, 8192, 16384)
    },
    # 16k tokens of a model 2,048 wide, as in the FlashAttention papers.
    "dense": {
        f"d{dim}-{mask}-s{seq}": self_attention(16384 // seq, seq, 2048 // dim, dim, causal)
        for dim in (64, 128, 256)
        for mask, causal in _MASKS.items()
        for seq in (512, 2048, 8192, 16384)
    },
    "models": {
        "llama8b-8k": self_attention(2, 8192, 32, 128, causal=True, kv_heads=8),
        "llama1b-2k": self_attention(8, 2048, 32, 64, causal=True, kv_heads=8),
        "gpt2-1k": self_attention(16, 1024, 12, 64, causal=True),
        "window1k-16k": self_attention(
            1, 16384, 32, 128, causal=True, kv_heads=8, window=(1023, 0)
        ),
        "image-dit-4608": self_attention(1, 4608, 24, 128),
        "vit-197": self_attention(256, 197, 16, 64),
        "cross-77": Workload(replace(self_attention(8, 4096, 10, 64).shape, seq_k=77)),
        "packed-docs": _packed(_DOCUMENTS),
    },
    "features": {
        **{
            f"{name}{suffix}": self_attention(2, 8192, 16, 128, causal, **modifier)
            for suffix, causal in (("", False), ("-causal", True))
            for name, modifier in _SCORE_MODIFIERS.items()
        },
        "bias": self_attention(2, 8192, 16, 128, bias=True),
        "padding-mask": self_attention(2, 8192, 16, 128, mask="padding"),
        "random-mask": self_attention(2, 8192, 16, 128, mask="random"),
        "key-range": self_attention(2, 8192, 16, 128, key_range=True),
        "d192-v128": self_attention(2, 8192, 16, 192, dim_v=128),
        "d192-v128-causal": self_attention(2, 8192, 16, 192, causal=True, dim_v=128),
        "d512": self_attention(2, 8192, 4, 512),
        "d512-causal": self_attention(1, 8192, 8, 512, causal=True),
    },
    "decode": {
        **{f"b1-k{keys}": _on_a_cache(1, 1, keys) for keys in (1024, 32768, 131072)},
        "b16-k4096": _on_a_cache(16, 1, 4096),
        "b64-k4096": _on_a_cache(64, 1, 4096),
        "b256-k1024": _on_a_cache(256, 1, 1024),
        "ragged": _on_a_cache(len(_REQUESTS), 1, max(_REQUESTS), seqlens_k=_REQUESTS),
        "speculative-4": _on_a_cache(32, 4, 4096),
    },
    "serving": {
        "prefill-paged": _on_a_cache(1, 8192, 8192),
        "prefill-dense": self_attention(1, 8192, 32, 128, causal=True, kv_heads=8),
        "mixed": _on_a_cache(65, 4096, 4096, seqlens_q=(4096, *[1] * 64)),
        "mixed-chunk": _on_a_cache(1, 4096, 4096),
        "mixed-decodes": _on_a_cache(64, 1, 4096),
    },
    "corners": {
        "chunk-512": _on_a_context(1, 512, 65536, 8, 1),
        "chunk-128": _on_a_context(1, 128, 32768),
        "chunk-16": _on_a_context(8, 16, 8192),
        "draft-8": _on_a_cache(16, 8, 8192, 64, 8),
        "draft-16": _on_a_cache(16, 16, 8192),
        "page1-prefill": _on_a_cache(1, 2048, 8192, page_size=1),
        "page1-decode": _on_a_cache(32, 1, 4096, page_size=1),
        "small-decode": _on_a_cache(8, 1, 512),
        "few-heads": _on_a_context(1, 4096, 4096, 4, 1),
        "frames-16": self_attention(4096, 16, 8, 64),
        "bert-128": self_attention(64, 128, 12, 64),
        "packed-short": _packed(tuple(16 + 61 * i % 185 for i in range(160))),
        "dit-d72": self_attention(64, 256, 16, 72),
        "unet-d40": self_attention(4, 4096, 8, 40),
        "swin-bias": self_attention(4096, 49, 3, 32, bias=True, learned=True),
        "mla-16k": self_attention(1, 16384, 16, 192, causal=True, dim_v=128),
    },
    "scaling": {
        **_series("queries", _QUERY_COUNTS, lambda n: _on_a_context(1, n, _CONTEXT)),
        **_series("paged-queries", _QUERY_COUNTS, lambda n: _on_a_cache(1, n, _CONTEXT)),
        **_series("decode-group", _GROUP_SIZES, lambda n: _on_a_cache(1, 1, _CONTEXT, 4 * n, 4)),
        **_series("draft-group", _GROUP_SIZES, lambda n: _on_a_cache(1, 8, _CONTEXT, 4 * n, 4)),
        **_series("decode-page", _PAGE_SIZES, lambda n: _on_a_cache(1, 1, _CONTEXT, page_size=n)),
        **_series("chunk-page", _PAGE_SIZES, lambda n: _on_a_cache(1, 256, _CONTEXT, page_size=n)),
    },
    "fp8-cache": {
        "b1-k1024": _on_a_cache(1, 1, 1024, fp8="kv"),
        "b1-k32768": _on_a_cache(1, 1, 32768, fp8="kv"),
        "b16-k4096": _on_a_cache(16, 1, 4096, fp8="kv"),
        "b64-k4096": _on_a_cache(64, 1, 4096, fp8="kv"),
        "b256-k1024": _on_a_cache(256, 1, 1024, fp8="kv"),
        "one-kv-head": _on_a_cache(64, 1, 8192, 8, 1, fp8="kv"),
        "d64": _on_a_cache(64, 1, 4096, 64, 8, 64, fp8="kv"),
        "speculative-4": _on_a_cache(32, 4, 4096, fp8="kv"),
        "chunk-2048": _on_a_cache(1, 2048, 16384, fp8="kv"),
    },
    "fp8-forward": {
        **{
            f"d{dim}-{mask}-s{seq}": self_attention(
                16384 // seq, seq, 2048 // dim, dim, causal, fp8="qkv"
            )
            for dim, seq in ((64, 8192), (128, 1024), (128, 4096), (128, 16384), (256, 8192))
            for mask, causal in _MASKS.items()
        },
        "llama8b-8k": self_attention(2, 8192, 32, 128, causal=True, kv_heads=8, fp8="qkv"),
    },
    "latent": {
        **{
            f"b{batch}-q{queries}-k{keys}-h{heads}": _latent(batch, queries, keys, heads)
            for batch, queries, keys, heads in (
                (1, 1, 32768, 16),
                (16, 1, 4096, 16),
                (128, 1, 4096, 16),
                (64, 2, 8192, 16),
                (64, 1, 8192, 64),
                (1, 1, 32768, 128),
                (128, 1, 4096, 128),
                (128, 2, 8192, 128),
            )
        },
        "fp8-b128-q1-k4096-h16": _latent(128, 1, 4096, 16, fp8="kv"),
    },
    "top-k": {
        "k16384-h128-d576-top2048": _top_k(2048, 16384, 128, 576, 2048),
        "k65536-h64-d576-top2048": _top_k(2048, 65536, 64, 576, 2048),
        "k8192-h64-d512-top512": _top_k(4096, 8192, 64, 512, 512),
        "decode-b32-h128": _latent(32, 1, 32768, 128, top_k=2048),
        "decode-b32-d128": _on_a_cache(32, 1, 32768, top_k=2048),
    },
    "cpu": {
        f"{dtype}-{mask}": self_attention(1, 2048, 8, 128, causal, dtype=dtype)
        for dtype in ("fp32", "bf16")
        for mask, causal in _MASKS.items()
    },
}
# These have workloads both with a KV cache and without, and some options use only the latter.
MIXED_SUITES = ("corners", "scaling", "random")
FP8_SUITES = ("fp8-cache", "fp8-forward")

# Batch, length, heads and head dim of what runs when nothing is asked for.
QUICK_SIZES = {
    "cuda": [(8, 1024, 16, 64), (2, 4096, 16, 128), (1, 8192, 8, 256)],
    "cpu": [(2, 512, 8, 64), (1, 2048, 8, 128)],
}
LADDER_SIZES = (16, 4096, 16, 128)


def random_suite(seed: int) -> dict[str, Workload]:
    """Of Python's generator only `random` is used, since it alone is the same in every version."""
    uniform = random.Random(seed).random

    def size(least: int, most: int) -> int:
        return round(least * float((most / least) ** uniform()))

    def one_of(*values: int) -> int:
        return values[int(uniform() * len(values))]

    def sizes(count: int, least: int, most: int) -> tuple[int, ...]:
        return tuple(size(least, most) for _ in range(count))

    def heads() -> tuple[int, int]:
        kv_heads = one_of(1, 2, 4, 8)
        return kv_heads * one_of(1, 2, 4, 6, 7, 8, 16), kv_heads

    def paged(batch: int, seq_q: int, seq_k: int, **features: Any) -> Workload:
        page_size = one_of(1, 4, 8, 16, 64, 256)
        return _on_a_cache(batch, seq_q, seq_k, *heads(), page_size=page_size, **features)

    def one_of_each() -> dict[str, Workload]:
        requests, chunk, short = sizes(size(2, 64), 16, 32768), size(64, 2048), size(16, 200)
        mixed = {"seqlens_q": (chunk, *[1] * len(requests)), "seqlens_k": (32768, *requests)}
        long, causal = size(4096, 16384), uniform() < 0.5
        dim, dim_v = (192, 128) if uniform() < 0.5 else (one_of(64, 128), None)
        return {
            "chunk": _on_a_context(size(1, 4), size(9, 2048), size(4096, 65536), *heads()),
            "paged-chunk": paged(size(1, 4), size(33, 2048), size(4096, 65536)),
            "draft": paged(size(1, 32), size(2, 32), size(1024, 16384)),
            "decode": paged(size(1, 64), 1, size(256, 8192)),
            "ragged": paged(len(requests), 1, max(requests), seqlens_k=requests),
            "mixed": paged(1 + len(requests), chunk, 32768, **mixed),
            "few-heads": self_attention(1, size(1024, 8192), size(1, 8), 128, causal, kv_heads=1),
            "short": self_attention(size(64, 2048), size(16, 200), size(2, 16), one_of(32, 64)),
            "packed": _packed(sizes(size(32, 256), 16, 200), *heads()),
            "odd-dim": self_attention(size(2, 16), size(256, 4096), 16, one_of(40, 72, 80, 96)),
            "bias": self_attention(2**17 // short, short, size(2, 8), 32, bias=True, learned=True),
            "long": self_attention(1, long, size(8, 32), dim, causal, dim_v=dim_v),
        }

    return {
        f"{kind}-{seed}.{number}": workload
        for number in range(_RANDOM_ROUNDS)
        for kind, workload in one_of_each().items()
    }


def suite_workloads(suites: Iterable[str], dtype: str | None, seed: int) -> list[Workload]:
    """A dtype replaces the suite's own, except in the CPU's suite, which has a choice of them."""
    return [
        replace(
            each,
            shape=replace(each.shape, dtype=dtype or each.shape.dtype),
            name_in_suite=f"{suite}/{name}",
        )
        for suite in dict.fromkeys(suites)
        for name, each in (random_suite(seed) if suite == "random" else SUITES[suite]).items()
        if suite != "cpu" or dtype in (None, each.shape.dtype)
    ]


def matching(workloads: list[Workload], patterns: list[str]) -> list[Workload]:
    """Those that any pattern names, with or without the suite."""

    def matches(workload: Workload, pattern: str) -> bool:
        names = (workload.name, workload.name.partition("/")[2])
        return any(fnmatchcase(name, pattern.strip().lower()) for name in names)

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            raise ValueError(
                f"--only {pattern!r} matches no workload; --list shows their names, "
                "and with --suite and --seed those of another suite or seed"
            )
    return [each for each in workloads if any(matches(each, pattern) for pattern in patterns)]
