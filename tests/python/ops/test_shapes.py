"""Unit-normal inputs over a grid of shapes, on every back end."""

import numpy as np
import pytest
from backends import random_inputs


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 192, 256])
def test_native_head_dims(backend, dtype, causal, dim):
    backend.check(*random_inputs(dtype, seq_q=150, seq_k=200, dim=dim), causal=causal)


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 192, 256])
def test_long_keys(backend, causal, dim):
    inputs = random_inputs("bf16", batch=1, seq_q=270, seq_k=1100, dim=dim)
    backend.check(*inputs, causal=causal)


@pytest.mark.parametrize(
    ("dim", "dim_v"),
    [(dim, dim) for dim in (8, 40, 59, 72, 111, 160, 248)] + [(192, 128), (64, 128), (59, 3)],
)
def test_other_head_dims(backend, causal, dim, dim_v):
    inputs = random_inputs("bf16" if causal else "fp16", dim=dim, dim_v=dim_v)
    backend.check(*inputs, causal=causal)


@pytest.mark.parametrize(
    ("element", "dim", "is_causal"),
    [("fp16", 264, False), ("bf16", 320, True), ("bf16", 512, True)],
)
def test_head_dims_above_256(backend, element, dim, is_causal):
    backend.check(*random_inputs(element, batch=1, dim=dim), causal=is_causal)


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2), (15, 5)])
def test_grouped_queries(backend, dtype, causal, heads, kv_heads):
    backend.check(*random_inputs(dtype, heads=heads, kv_heads=kv_heads), causal=causal)


@pytest.mark.parametrize("seq_k", [1, 31, 33, 63, 64, 65, 128, 129, 640, 1025])
def test_lengths_around_tile_edges(backend, causal, seq_k):
    for seq_q in {1, 15, 17, 63, 64, 65, 127, 128, 129, seq_k}:
        inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k, dim=128)
        backend.check(*inputs, causal=causal)


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(backend, seed):
    random = np.random.default_rng(seed)
    kv_heads = int(random.integers(1, 4))
    inputs = random_inputs(
        random.choice(backend.dtypes),
        batch=random.integers(1, 4),
        seq_q=random.integers(1, 300),
        seq_k=random.integers(1, 500),
        heads=kv_heads * random.integers(1, 4),
        kv_heads=kv_heads,
        dim=random.choice([32, 64, 96, 128]),
        seed=seed,
    )
    backend.check(*inputs, causal=bool(random.integers(2)), scale=random.uniform(0.02, 0.2))
