"""Each feature alone, all of them together, and random choices of them, on every back end."""

import numpy as np
import pytest
from backends import packed_inputs, random_inputs
from features import ALL_FEATURES, ALL_PACKED_FEATURES, draw_options

FEW_FEATURES = [
    ["left"],
    ["right"],
    ["left", "right"],
    ["causal", "left", "right"],
    ["softcap"],
    ["alibi"],
    ["alibi", "q_offset"],
    ["causal", "sinks"],
    ["bias"],
    ["fp32 bias"],
    ["mask"],
    ["causal", "q_offset"],
    ["causal", "q_offsets"],
    ["key_range"],
    ["causal", "key_range"],
]
EACH_FEATURE = pytest.mark.parametrize("features", FEW_FEATURES, ids="+".join)


@EACH_FEATURE
def test_a_feature(backend, features):
    inputs = random_inputs("bf16", seq_q=150, seq_k=333, heads=4, kv_heads=2)
    backend.check(*inputs, **draw_options(features, *inputs, seed=1))


@EACH_FEATURE
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 300), (1100, 1300)])
def test_a_feature_on_one_query_and_on_many(hardware, features, seq_q, seq_k):
    inputs = random_inputs("fp16", seq_q=seq_q, seq_k=seq_k, heads=1, dim=128)
    hardware.check(*inputs, **draw_options(features, *inputs, seed=2))


def test_all_features_together(backend, seed_of_few):
    seq_q, seq_k = np.random.default_rng(seed_of_few).integers(65, [300, 500])
    inputs = random_inputs("fp16", seq_q=seq_q, seq_k=seq_k, kv_heads=1, dim=128, seed=seed_of_few)
    backend.check(*inputs, **draw_options(ALL_FEATURES, *inputs, seed=seed_of_few))


def test_all_features_together_on_packed_sequences(backend, seed_of_few):
    lengths = np.random.default_rng(seed_of_few).integers(65, 300, (2, 3))
    inputs, packing = packed_inputs("bf16", *lengths, kv_heads=1, dim=128, seed=seed_of_few)
    options = draw_options(ALL_PACKED_FEATURES, *inputs, batch=3, seed=seed_of_few)
    backend.check(*inputs, **packing, **options)


@pytest.mark.parametrize(("dim", "dim_v"), [(59, 59), (192, 128), (256, 256), (512, 320)])
def test_all_features_together_at_other_head_dims(hardware, dim, dim_v):
    inputs = random_inputs("bf16", seq_q=150, seq_k=333, dim=dim, dim_v=dim_v)
    options = draw_options(ALL_FEATURES, *inputs)
    hardware.check(*inputs, **options)


def test_features_in_every_kind_of_array(framework):
    inputs = random_inputs("fp16", dim=128)
    framework.check(*inputs, **draw_options(ALL_FEATURES, *inputs))
    inputs, packing = packed_inputs("bf16", [70, 100], dim=128)
    framework.check(*inputs, **packing, **draw_options(ALL_PACKED_FEATURES, *inputs, batch=2))


def test_random_features(hardware, seed_of_many):
    random = np.random.default_rng(seed_of_many)
    longest = random.choice([8, 64, 300, 300, 600, 1500])
    batch, kv_heads, group = random.integers(1, 3 if longest > 600 else [5, 3, 4], 3)
    dim, dim_v = random.choice(
        [(d, d) for d in (32, 40, 64, 64, 96, 128, 128, 192, 256)] + [(192, 128), (64, 128)]
    )
    element = random.choice(hardware.dtypes)
    shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v}

    def some_of(features):
        chance = random.choice([0.2, 0.5])
        return [name for name in ["causal", "q_offset", *features] if random.random() < chance]

    if random.random() < 0.35:
        lengths = random.integers(longest + 1, size=(2, batch))
        inputs, options = packed_inputs(element, *lengths, **shape, seed=seed_of_many)
        features = some_of(ALL_PACKED_FEATURES)
        options |= draw_options(features, *inputs, batch=batch, seed=seed_of_many)
    else:
        seq_q, seq_k = random.integers(longest // 2, longest + 1, 2)
        shape |= {"batch": batch, "seq_q": seq_q, "seq_k": seq_k}
        inputs = random_inputs(element, **shape, seed=seed_of_many)
        options = draw_options(some_of([*ALL_FEATURES, "fp32 bias"]), *inputs, seed=seed_of_many)
    hardware.check(*inputs, **options, scale=random.uniform(0.5, 1.5) * dim**-0.5)
