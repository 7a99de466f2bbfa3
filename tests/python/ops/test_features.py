"""Each feature alone, and all of them together, on every back end."""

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


@pytest.mark.parametrize("seed", range(8))
def test_all_features_together(backend, seed):
    seq_q, seq_k = np.random.default_rng(seed).integers(65, [300, 500])
    inputs = random_inputs("fp16", seq_q=seq_q, seq_k=seq_k, kv_heads=1, dim=128, seed=seed)
    backend.check(*inputs, **draw_options(ALL_FEATURES, *inputs, seed=seed))


@pytest.mark.parametrize("seed", range(8))
def test_all_features_together_on_packed_sequences(backend, seed):
    lengths = np.random.default_rng(seed).integers(65, 300, (2, 3))
    inputs, packing = packed_inputs("bf16", *lengths, kv_heads=1, dim=128, seed=seed)
    options = draw_options(ALL_PACKED_FEATURES, *inputs, batch=3, seed=seed)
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
