"""Gradients for each shape and feature, on every back end. features.py says what is emulated."""

import numpy as np
import pytest
from backends import (
    DeviceArrayBackend,
    NumPyBackend,
    attention_backward,
    newest_family,
    packed_inputs,
    random_inputs,
    random_upstream,
    seeded_attention,
)
from features import ALL_PACKED_TRAINING_FEATURES, ALL_TRAINING_FEATURES, draw_options
from reference import attention, judge_gradients

from tileattn import _core

FEW_FEATURES = [
    ["left"],
    ["causal", "left", "right"],
    ["softcap"],
    ["alibi", "q_offset"],
    ["causal", "sinks"],
    ["bias"],
    ["fp32 bias"],
    ["mask"],
    ["causal", "q_offsets"],
    ["key_range"],
    ["dropout"],
    ["deterministic"],
    ["causal", "left", "deterministic"],
]


def check_with_d_lse(backend, inputs, **options):
    d_out, d_lse = random_upstream(inputs[0], inputs[2])
    return backend.check_backward(*inputs, d_out, d_lse=d_lse, **options)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(128, 128), (70, 90), (150, 333), (300, 131)])
def test_lengths(backend, causal, seq_q, seq_k):
    backend.check_backward(*random_inputs("bf16", seq_q=seq_q, seq_k=seq_k), causal=causal)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (1, 300), (300, 1), (700, 700), (300, 1100)])
def test_very_short_and_longer_lengths(hardware, causal, seq_q, seq_k):
    inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k, heads=1)
    hardware.check_backward(*inputs, causal=causal)


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (3, 1)])
def test_grouped_heads(backend, causal, heads, kv_heads):
    inputs = random_inputs("bf16", seq_q=150, seq_k=140, heads=heads, kv_heads=kv_heads)
    backend.check_backward(*inputs, causal=causal)


@pytest.mark.parametrize(
    ("seq_q", "seq_k", "heads"), [(1100, 140, 1), (400, 400, 4), (700, 200, 3)]
)
def test_so_few_tiles_of_keys_that_each_is_cut_into_shares(backend, causal, seq_q, seq_k, heads):
    inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k, heads=heads, kv_heads=1)
    backend.check_backward(*inputs, causal=causal, q_offset=0)


@pytest.mark.parametrize("dim", [64, 256])
def test_shares_of_packed_sequences(hardware, dim):
    inputs, packing = packed_inputs("bf16", [1200, 70], [150, 70], kv_heads=1, dim=dim)
    hardware.check_backward(*inputs, **packing, causal=True, q_offset=0, max_seqlen_q=900)


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_blocks_of_keys_add_to_each_query(backend, deterministic):
    inputs = random_inputs("bf16", batch=1, seq_q=200, seq_k=800, kv_heads=1)
    backend.check_backward(*inputs, causal=True, deterministic=deterministic)


def test_through_the_lse(backend, causal):
    q, _, v = inputs = random_inputs("bf16", seq_q=150, seq_k=140)
    check_with_d_lse(backend, inputs, causal=causal)
    d_out, d_lse = random_upstream(q, v)
    gradients = backend.check_backward(*inputs, np.zeros_like(d_out), d_lse=d_lse, causal=causal)
    assert not gradients["d_v"].any()


@pytest.mark.parametrize("element", ["fp16", "fp32"])
def test_other_dtypes(hardware, element):
    if element not in hardware.dtypes:
        pytest.skip("only the CPU takes fp32")
    check_with_d_lse(hardware, random_inputs(element, seq_q=150, seq_k=333), causal=True)


@pytest.mark.parametrize(
    ("dim", "dim_v"),
    [(d, d) for d in (32, 40, 59, 72, 96, 111, 128, 160, 192, 256, 512)] + [(192, 128), (64, 128)],
)
def test_head_dims(hardware, dim, dim_v):
    inputs = random_inputs("bf16", batch=1, seq_q=200, seq_k=300, kv_heads=1, dim=dim, dim_v=dim_v)
    hardware.check_backward(*inputs, causal=True)


def test_wide_heads_deterministically(backend):
    inputs = random_inputs("bf16", batch=1, seq_q=150, seq_k=200, kv_heads=1, dim=256)
    backend.check_backward(*inputs, causal=True, deterministic=True)


@pytest.mark.parametrize("features", FEW_FEATURES, ids="+".join)
def test_a_feature(hardware, features):
    inputs = random_inputs("bf16", seq_q=150, seq_k=333, kv_heads=1)
    check_with_d_lse(hardware, inputs, **draw_options(features, *inputs, seed=1))


@pytest.mark.parametrize(
    "shape",
    [(2, 4, 70, 140), (1, 4, 70, 140), (2, 1, 70, 140), (70, 140), (2, 1, 1, 140), (4, 70, 1), ()],
    ids=str,
)
def test_a_bias_gradient_is_summed_over_broadcast_axes(hardware, shape):
    inputs = random_inputs("bf16", seq_k=140, heads=4, kv_heads=2)
    bias = np.array(np.random.default_rng(0).standard_normal(shape), inputs[0].dtype)
    check_with_d_lse(hardware, inputs, bias=bias)


@pytest.mark.parametrize(
    "shape", [(2, 70, 140), (70, 140), (5, 1, 1, 140), (2, 70, 1), (140,), ()], ids=str
)
@pytest.mark.parametrize("batch", [1, 5])
def test_a_small_bias_gradient_is_split_over_many_blocks(backend, batch, shape):
    inputs = random_inputs("bf16", batch=batch, seq_k=140)
    bias = np.array(np.random.default_rng(0).standard_normal(shape), inputs[0].dtype)
    bias = bias[:batch] if bias.ndim == 4 else bias
    plans = _core.logged_plans(lambda: check_with_d_lse(backend, inputs, bias=bias))
    if plans and (batch > 1 or len(shape) < 2):
        assert plans[-1].kernels[-1].startswith("tileattn_sum_partials")


def test_a_bias_of_stride_zero_gets_a_gradient_for_each_element(hardware):
    inputs = random_inputs("bf16")
    row = np.random.default_rng(0).standard_normal(90, np.float32)
    hardware.check_backward(*inputs, bias=np.broadcast_to(row, (2, 2, 70, 90)))


def test_a_bias_and_sinks_in_another_dtype_get_fp32_gradients(hardware):
    inputs = random_inputs("bf16")
    bias = np.random.default_rng(0).standard_normal((70, 90)).astype(np.float16)
    hardware.check_backward(*inputs, bias=bias)
    hardware.check_backward(*inputs, causal=True, sinks=np.array([1.0, 3.0]))


@pytest.mark.parametrize("seed", range(3))
def test_all_features_together(backend, seed):
    seq_q, seq_k = np.random.default_rng(seed).integers(65, [200, 300])
    inputs = random_inputs("fp16", seq_q=seq_q, seq_k=seq_k, kv_heads=1, dim=128, seed=seed)
    check_with_d_lse(backend, inputs, **draw_options(ALL_TRAINING_FEATURES, *inputs, seed=seed))


@pytest.mark.parametrize("seed", range(3))
def test_all_features_together_on_packed_sequences(backend, seed):
    lengths = np.random.default_rng(seed).integers(65, 200, (2, 3))
    inputs, packing = packed_inputs("bf16", *lengths, kv_heads=1, dim=128, seed=seed)
    options = draw_options(ALL_PACKED_TRAINING_FEATURES, *inputs, batch=3, seed=seed)
    check_with_d_lse(backend, inputs, **packing, **options)


@pytest.mark.parametrize(("dim", "dim_v"), [(59, 59), (192, 128), (256, 256), (512, 320)])
def test_all_features_together_at_other_head_dims(hardware, dim, dim_v):
    inputs = random_inputs("bf16", seq_q=100, seq_k=150, kv_heads=1, dim=dim, dim_v=dim_v)
    check_with_d_lse(hardware, inputs, **draw_options(ALL_TRAINING_FEATURES, *inputs))


def test_packed_sequences(backend):
    inputs, packing = packed_inputs("bf16", [300, 1, 0, 70, 129], [260, 5, 9, 0, 129], kv_heads=1)
    check_with_d_lse(backend, inputs, **packing, causal=True, deterministic=True)


@pytest.mark.parametrize("hint", [None, 1, 10**6])
def test_packed_sequences_with_any_hint(hardware, hint):
    inputs, packing = packed_inputs("bf16", [150, 3, 300], [400, 1, 130], heads=1)
    offsets = {name: array.astype(np.int64) for name, array in packing.items()}
    hardware.check_backward(*inputs, **offsets, max_seqlen_q=hint, max_seqlen_k=hint)


def joined(parts):
    """The gradients of a call, from those of its two ranges of keys."""
    whole = {name: np.concatenate([x[name] for x in parts], axis=1) for name in ("d_k", "d_v")}
    return whole | {"d_q": parts[0]["d_q"] + parts[1]["d_q"]}


def test_the_shares_of_merged_parts_sum_to_the_whole(backend, causal):
    q, k, v = random_inputs("bf16", seq_q=150, seq_k=300, kv_heads=1)
    d_out, d_lse = random_upstream(q, v)
    out, lse = attention(q, k, v, causal=causal)
    merged = out.astype(q.dtype, order="C"), lse.astype(np.float32)
    shares = [
        backend.run_backward(
            q, k[:, keys], v[:, keys], d_out,
            d_lse=d_lse, results=merged, causal=causal, q_offset=150 - keys.start,
        )
        for keys in (slice(0, 200), slice(200, 300))
    ]  # fmt: skip
    judge_gradients(q, k, v, d_out, joined(shares), d_lse=d_lse, causal=causal)


def test_every_kind_of_array(framework):
    q, k, v = inputs = random_inputs("fp16", dim=125)
    options = draw_options(ALL_TRAINING_FEATURES, *inputs)
    d_out, d_lse = random_upstream(q, v)
    *placed, placed_d_out, placed_d_lse = map(framework.place, (*inputs, d_out, d_lse))
    placed_options = framework.place_options(options)
    results = seeded_attention(*placed, return_lse=True, **placed_options)
    gradients = attention_backward(
        *placed, *results, placed_d_out, d_lse=placed_d_lse, **placed_options
    )
    named = gradients._asdict().items()
    downloaded = {name: framework.download(x) for name, x in named if x is not None}
    judge_gradients(q, k, v, d_out, downloaded, d_lse=d_lse, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"d_out": np.zeros((2, 70, 2, 8), np.float32)}, ValueError, "d_out has shape"),
        ({"d_out": np.zeros((2, 70, 2, 64), np.float16)}, TypeError, "d_out has dtype"),
        ({"out": None}, TypeError, "out is a NoneType"),
        ({"lse": np.zeros((2, 70, 2), np.float32)}, ValueError, "lse has shape"),
        ({"d_lse": np.zeros((2, 2, 70))}, TypeError, "d_lse has dtype float64"),
        ({"dropout": 0.1}, ValueError, "seed is not set"),
        ({"dropout": 0.1, "seed": np.zeros(1, np.int32)}, TypeError, "seed has dtype int32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q, k, v = random_inputs("fp32")
    d_out, lse = random_upstream(q, v)
    with pytest.raises(error, match=message):
        attention_backward(q, k, v, **{"out": d_out, "lse": lse, "d_out": d_out} | change)


@pytest.mark.parametrize("seed", range(80))
def test_random_sizes(hardware, seed):
    """Needs no kernels beyond those of test_a_feature."""
    random = np.random.default_rng(seed)
    batch, kv_heads, group = random.integers(1, 3, 3)
    seq_q, seq_k = random.integers(4, random.choice([20, 70, 140, 300]), 2)
    shape = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads}
    inputs = random_inputs("bf16", **shape, seq_q=seq_q, seq_k=seq_k, seed=seed)
    features = FEW_FEATURES[seed % len(FEW_FEATURES)]
    check_with_d_lse(hardware, inputs, **draw_options(features, *inputs, seed=seed))


def test_float32_gradients_of_rows_that_few_keys_dominate():
    """There the errors of dP and delta hardly average out."""
    for seed in range(60):
        inputs = random_inputs("fp32", seq_q=6, seq_k=7, heads=20, dim=59, seed=seed)
        bias = 2 * np.random.default_rng(seed).standard_normal((6, 7), np.float32)
        NumPyBackend().check_backward(*inputs, bias=bias, scale=0.19)


@pytest.mark.parametrize("keys", [2, 4])
def test_float32_gradients_of_heavy_keys_ignore_what_their_values_share(keys):
    """The keys tie, and the output is exactly the shared part, which dP and delta both contain."""
    q, k, v = random_inputs("fp32", seq_q=20, seq_k=keys, dim=59)
    own = np.round(4 * v[:, : keys // 2])
    v = np.concatenate([own, -own], axis=1)
    q, (d_out, _) = np.zeros_like(q), random_upstream(q, v)
    plain, shifted = (NumPyBackend().run_backward(q, k, x, d_out)["d_q"] for x in (v, v + 2**16))
    np.testing.assert_array_equal(shifted, plain)
    assert plain.any()


@pytest.mark.emulated
@pytest.mark.parametrize("dim", [64, 192])
def test_later_heads_are_prepared_beside_the_first_tiles(dim):
    """The emulator's four SMs make a small problem large."""
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    inputs = random_inputs("bf16", batch=24, seq_q=200, seq_k=200, heads=4, kv_heads=2, dim=dim)
    check = DeviceArrayBackend().check_backward
    *_, plan = _core.logged_plans(lambda: check(*inputs, causal=True))
    assert sum("prepare_backward" in name for name in plan.kernels) == 2
