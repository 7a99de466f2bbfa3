"""The edges of windows, query offsets and key ranges, on every back end."""

import numpy as np
import pytest
from backends import random_inputs
from features import ALL_FEATURES, draw_options

INT32, INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(140, 400), (400, 140)])
@pytest.mark.parametrize(
    "window",
    [
        (0, 1),
        (1, 0),
        (63, 0),
        (64, 64),
        (127, 1),
        (128, 0),
        (129, 200),
        (0, None),
        (100, None),
        (None, 0),
        (None, 130),
        (None, None),
        (5000, 3),
        (3, 5000),
        (INT32.max, INT32.max),
        (2**40, 2**40),
    ],
    ids=str,
)
def test_window_edges(backend, window, seq_q, seq_k):
    backend.check(*random_inputs("bf16", batch=1, heads=1, seq_q=seq_q, seq_k=seq_k), window=window)


def test_a_window_of_one_key_copies_its_value(backend):
    q, k, v = random_inputs("bf16", seq_q=200, seq_k=333)
    np.testing.assert_array_equal(backend.check(q, k, v, window=(0, 0)), v[:, -200:])


def test_tiles_that_a_window_hides_are_not_visited(backend):
    q, k, v = random_inputs("bf16", batch=1, seq_k=1000)
    options = {"window": (20, 20), "q_offset": 530}
    clean = backend.check(q, k, v, **options)
    v[:, :250] = v[:, 880:] = np.nan  # a weight of 0 would not hide these
    np.testing.assert_array_equal(backend.run(q, k, v, **options)[0], clean)


@pytest.mark.parametrize("q_offset", [0, 1, -1, -100, -140, 299, 340, 1000, 2**30, -(2**30)])
@pytest.mark.parametrize("window", [(None, 0), (50, 10), (50, None)], ids=str)
def test_any_query_offset(backend, q_offset, window):
    inputs = random_inputs("bf16", batch=1, heads=1, seq_q=140, seq_k=300)
    backend.check(*inputs, q_offset=q_offset, window=window)


@pytest.mark.parametrize("limits", [INT32, INT64], ids=["int32", "int64"])
def test_an_offset_for_each_sample(backend, limits):
    far = limits.max // 2 + 6  # as an int64 cut to 32 bits, it would be 5
    offsets = np.array([0, 77, -30, -140, 300, far, -far, limits.max, limits.min], limits.dtype)
    inputs = random_inputs("bf16", batch=len(offsets), heads=1, seq_q=140, seq_k=300)
    backend.check(*inputs, causal=True, q_offset=offsets)


def test_key_range_edges(backend, causal):
    ranges = [(0, 300), (0, 0), (300, 300), (0, 1), (299, 300), (128, 256), (127, 129), (1, 299)]
    inputs = random_inputs("bf16", batch=len(ranges), heads=1, seq_q=140, seq_k=300)
    backend.check(*inputs, causal=causal, key_range=np.array(ranges, np.int32))


@pytest.mark.parametrize("limits", [INT32, INT64], ids=["int32", "int64"])
def test_wrong_key_ranges_are_clamped(backend, causal, limits):
    far = limits.max // 2 + 6
    ranges = [(-5, 40), (40, 999), (80, 20), (-9, -1), (400, 500), (-far, far), (far, 50)]
    ranges = np.array([*ranges, (limits.min, limits.max)], limits.dtype)
    backend.check(
        *random_inputs("bf16", batch=len(ranges), heads=1), causal=causal, key_range=ranges
    )


@pytest.mark.parametrize(
    ("element", "dim", "features"),
    [("bf16", 64, []), ("bf16", 64, ["causal"]), ("fp16", 128, ALL_FEATURES)],
    ids=["full", "causal", "all"],
)
def test_garbage_outside_the_key_range_changes_no_bit(backend, element, dim, features):
    ranges = np.array([(0, 131), (70, 300), (130, 141), (9, 9)], np.int32)
    q, k, v = random_inputs(element, batch=4, heads=1, seq_q=140, seq_k=300, dim=dim)
    options = draw_options(features, q, k, v) | {"key_range": ranges}
    clean = backend.check(q, k, v, **options)
    for sample, (start, end) in enumerate(ranges):
        for array in (k, v):
            array[sample, :start] = array[sample, end:] = np.nan
    np.testing.assert_array_equal(backend.check(q, k, v, **options), clean)


def test_strided_offsets_and_ranges(backend):
    table = np.array([[3, 20, 0], [-1, -1, -1], [80, 61, 90], [-1, -1, -1], [7, -9, 20]], np.int32)
    inputs = random_inputs("bf16", batch=3)
    backend.check(*inputs, causal=True, key_range=table[:3:2].T, q_offset=table[::2, 1])
