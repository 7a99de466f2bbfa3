"""Heads of more than 256 columns, which have Hopper kernels of their own, with every feature."""

import numpy as np
import pytest
from backends import packed_inputs, random_inputs, random_upstream

SHAPE = {"batch": 2, "seq_q": 140, "seq_k": 200, "heads": 2, "kv_heads": 1, "dim": 512}
_RANDOM = np.random.default_rng(0)
FEATURES = {
    "plain": {},
    "causal": {"causal": True},
    "window and sinks": {"window": (70, 10), "sinks": np.float32([1, -2])},
    "softcap and alibi": {"softcap": 3.0, "alibi_slopes": np.float32([0.1, 0.01]), "causal": True},
    "bias": {"bias": _RANDOM.standard_normal((2, 140, 200), np.float32)},
    "mask": {"mask": _RANDOM.random((2, 1, 140, 200)) < 0.5},
    "dropout": {"dropout": 0.25, "seed": np.int64([7])},
    "ranges": {
        "key_range": np.int32([[70, 190], [5, 5]]),
        "q_offset": np.int32([3, 0]),
        "causal": True,
    },
    "early queries": {"causal": True, "q_offset": -100},
    "invariant": {"causal": True, "batch_invariant": True, "deterministic": True},
}


def check_both_directions(backend, inputs, **options):
    backend.check(*inputs, **options)
    backend.check_backward(*inputs, d_lse=random_upstream(inputs[0], inputs[2])[1], **options)


@pytest.mark.parametrize("feature", FEATURES)
def test_features(backend, feature):
    check_both_directions(backend, random_inputs("bf16", **SHAPE), **FEATURES[feature])


@pytest.mark.parametrize(("dim", "dim_v"), [(264, 264), (512, 40), (64, 400)])
def test_narrower_heads_in_fp16(backend, dim, dim_v):
    inputs = random_inputs("fp16", batch=1, seq_q=300, seq_k=300, heads=1, dim=dim, dim_v=dim_v)
    check_both_directions(backend, inputs, causal=True)


def test_packed(backend):
    inputs, offsets = packed_inputs("bf16", [70, 0, 1, 200], [70, 9, 130, 64], kv_heads=1, dim=512)
    check_both_directions(backend, inputs, causal=True, **offsets)


@pytest.mark.parametrize("operand", ["mask", "bias"])
def test_hidden_keys_may_hold_nan(backend, operand):
    q, k, v = random_inputs("bf16", **SHAPE | {"batch": 1})
    is_kept = np.arange(200) % 9 != 4
    options = {operand: is_kept if operand == "mask" else np.where(is_kept, 0, -np.inf).astype("f")}
    d_out, _ = random_upstream(q, v)
    expected = backend.run(q, k, v, **options)[0], backend.run_backward(q, k, v, d_out, **options)
    k[:, ~is_kept] = v[:, ~is_kept] = np.nan
    np.testing.assert_array_equal(backend.run(q, k, v, **options)[0], expected[0])
    for name, gradient in backend.run_backward(q, k, v, d_out, **options).items():
        np.testing.assert_array_equal(gradient, expected[1][name], name)
