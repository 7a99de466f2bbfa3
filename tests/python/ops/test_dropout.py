"""Dropout's mask: the same on every back end and in both directions, and random enough."""

import ml_dtypes
import numpy as np
import pytest
from backends import packed_inputs, random_inputs
from features import ALL_PACKED_TRAINING_FEATURES, ALL_TRAINING_FEATURES, draw_options
from reference import DTYPES, dropout_keeps

import tileattn

SEED = np.array([-0x123456789ABCDEF])
SIGMAS = 5


def assert_uncorrelated(first, second, rate):
    """For two sets of draws that are each kept at `rate`."""
    correlation = np.mean((first - rate) * (second - rate)) / (rate * (1 - rate))
    assert abs(correlation) < SIGMAS / np.sqrt(first.size)


def test_the_forward_with_all_features(backend):
    inputs = random_inputs("fp16", seq_q=150, seq_k=200, kv_heads=1, dim=128)
    backend.check(*inputs, **draw_options(ALL_TRAINING_FEATURES, *inputs))
    inputs, packing = packed_inputs("bf16", [70, 150, 100], kv_heads=1, dim=128)
    options = draw_options(ALL_PACKED_TRAINING_FEATURES, *inputs, batch=3)
    backend.check(*inputs, **packing, **options)


@pytest.mark.parametrize("seq_q", [1, 300, 1100])
def test_the_forward_at_any_length(hardware, seq_q):
    inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=300, kv_heads=1)
    hardware.check(*inputs, dropout=0.2, seed=SEED)


def test_both_directions_draw_exactly_the_reference_mask(hardware):
    """With equal weights, rows of the identity as v and d_out show the mask itself."""
    q = np.zeros((2, 64, 3, 64), DTYPES["bf16"])
    identity = np.broadcast_to(np.eye(64, dtype=q.dtype)[:, None], q.shape)
    expected = dropout_keeps(SEED, 0.5, (2, 3, 64, 64)) / 32
    out, _ = hardware.run(q, q, identity, dropout=0.5, seed=SEED)
    np.testing.assert_array_equal(out.transpose(0, 2, 1, 3), expected)
    d_v = hardware.run_backward(q, q, identity, identity, dropout=0.5, seed=SEED)["d_v"]
    np.testing.assert_array_equal(d_v.transpose(0, 2, 3, 1), expected)


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_a_single_key_gives_q_and_k_next_to_no_gradient(hardware, name):
    q, k, v = random_inputs(name)
    options = {"window": (0, 0), "dropout": 0.4, "seed": SEED}
    gradients = hardware.check_backward(q, k, v, extreme=True, **options)
    # A delta from the rounded output would leave about 50 times this.
    limit = float(ml_dtypes.finfo(q.dtype).eps) / 20
    assert max(np.abs(gradients[x].astype(float)).max() for x in ("d_q", "d_k")) < limit


def test_dropping_everything(hardware):
    inputs = random_inputs("bf16")
    assert not hardware.check(*inputs, dropout=1, seed=SEED).any()
    gradients = hardware.check_backward(*inputs, dropout=1, seed=SEED)
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_holds_along_every_axis(dropout):
    keeps = dropout_keeps(SEED, dropout, (4, 4, 200, 200))
    for axes in [(0, 1, 2, 3), (2, 3), (0, 1, 2), (0, 1, 3)]:
        rates = keeps.mean(axis=axes)
        sigma = np.sqrt(dropout * (1 - dropout) * rates.size / keeps.size)
        assert np.abs(rates - (1 - dropout)).max() < SIGMAS * sigma + rates.size / keeps.size


@pytest.mark.parametrize("axis", range(4), ids=["samples", "heads", "rows", "columns"])
def test_draws_are_independent_along(axis):
    keeps = np.moveaxis(dropout_keeps(SEED, 0.3, (5, 5, 160, 160)), axis, 0)
    for distance in (1, 2, 3, 4, 8, 16, 64, 128):
        if distance < len(keeps):
            assert_uncorrelated(keeps[:-distance], keeps[distance:], 0.7)


@pytest.mark.parametrize("step", [1, 2**32, 2**62])
def test_draws_are_independent_across_seeds(step):
    first, second = (dropout_keeps(SEED + x, 0.3, (2, 2, 200, 200)) for x in (0, step))
    assert_uncorrelated(first, second, 0.7)
    assert_uncorrelated(first[:, 1], second[:, 0], 0.7)


def test_the_seed_comes_from_the_frameworks_generator(framework):
    inputs = random_inputs("fp16", dim=128)
    options = draw_options(ALL_TRAINING_FEATURES, *inputs)
    del options["seed"]
    placed, options = [*map(framework.place, inputs)], framework.place_options(options)

    def attend(**change):
        return framework.download(tileattn.attention(*placed, **options | change))

    framework.seed_generator(1)
    first, second = attend(), attend()
    assert not np.array_equal(first, second)
    framework.seed_generator(1)
    attend(dropout=0)  # draws nothing
    np.testing.assert_array_equal(attend(), first)
