"""Keys that no query of their sequence sees may hold anything, in both directions."""

import ml_dtypes
import numpy as np
import pytest
from backends import packed_inputs, random_inputs, random_upstream

KEYS = np.arange(400)
PADDING = np.stack([KEYS < 150, (KEYS >= 131) & (KEYS % 7 != 0)])
KEY_MASK = PADDING[:, None, None]
KEY_BIAS = np.where(KEY_MASK, np.cos(KEYS), -np.inf).astype(np.float32)


def check_hidden(backend, inputs, is_visible, **options):
    """Asserts that both directions are right, and the same whatever the other keys hold."""
    q, k, v = inputs
    d_out, _ = random_upstream(q, v)
    options["deterministic"] = True
    out = backend.check(q, k, v, **options)
    gradients = backend.check_backward(q, k, v, d_out, **options)
    assert not is_visible.all()
    random = np.random.default_rng(0)
    for array in (k, v):  # rows with a few harmful entries, or with many
        hidden = array[~is_visible]
        garbage = [np.nan, np.inf, -np.inf, ml_dtypes.finfo(array.dtype).max]
        is_spoiled = random.random(hidden.shape) < random.choice([0.02, 1], (len(hidden), 1, 1))
        array[~is_visible] = np.where(
            is_spoiled, random.choice(garbage, (len(hidden), 1, 1)), hidden
        )
    np.testing.assert_array_equal(backend.run(q, k, v, **options)[0], out)
    for name, gradient in backend.run_backward(q, k, v, d_out, **options).items():
        np.testing.assert_array_equal(gradient, gradients[name], name)


def between(begin, end):
    return np.broadcast_to(
        (np.reshape(begin, (-1, 1)) <= KEYS) & (np.reshape(end, (-1, 1)) > KEYS), (2, 400)
    )


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("offset", [0, 203, 330])
def test_before_the_window_and_after_the_last_query(backend, dim, offset):
    inputs = random_inputs("bf16", seq_k=400, heads=2, kv_heads=1, dim=dim)
    check_hidden(
        backend, inputs, between(offset - 50, offset + 70), window=(50, 0), q_offset=offset
    )


def test_after_the_last_query_of_a_top_left_causal_mask(backend):
    check_hidden(backend, random_inputs("bf16", seq_k=400), between(0, 70), causal=True, q_offset=0)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("is_invariant", [False, True])
def test_with_an_offset_for_each_sequence(backend, dim, is_invariant):
    random = np.random.default_rng(dim)
    for seq_q in random.integers(1, 200, 4):
        offsets, (left, right) = random.integers(-20, 400, 2, np.int32), random.integers(90, size=2)
        inputs = random_inputs("bf16", seq_q=seq_q, seq_k=400, heads=1, dim=dim)
        is_visible = between(offsets - left, offsets + seq_q + right)
        options = {"window": (left, right), "q_offset": offsets, "batch_invariant": is_invariant}
        check_hidden(backend, inputs, is_visible, **options)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("is_invariant", [False, True])
def test_in_packed_sequences(backend, dim, is_invariant):
    inputs, packing = packed_inputs("bf16", [70, 10], [250, 150], dim=dim)
    is_visible = between([50, 300], [170, 360]).any(axis=0)
    options = {"window": (50, 0), "q_offset": 100, "batch_invariant": is_invariant}
    check_hidden(backend, inputs, is_visible, **options, **packing)


@pytest.mark.parametrize("seq_q", [1, 40, 130])
@pytest.mark.parametrize("ranged", [False, True])
def test_a_whole_batch_invariant_block_before_the_window(backend, seq_q, ranged):
    """A ragged tile ends with the last query, so its first rows would see keys of that block."""
    inputs = random_inputs("bf16", seq_q=seq_q, seq_k=400, heads=4, kv_heads=1)
    options = {"window": (267 - seq_q, 0), "batch_invariant": True}
    if ranged:
        options["key_range"] = np.int32([[0, 400]] * 2)
    check_hidden(backend, inputs, between(133, 400), **options)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("options", [{"mask": KEY_MASK}, {"bias": KEY_BIAS}], ids=["mask", "bias"])
def test_under_a_mask_of_keys(backend, dim, options):
    check_hidden(backend, random_inputs("bf16", seq_k=400, kv_heads=1, dim=dim), PADDING, **options)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_under_a_mask_of_scores(backend, dim, name):
    inputs = random_inputs("bf16", seq_q=150, seq_k=400, kv_heads=1, dim=dim)
    keeps = KEY_MASK & (np.random.default_rng(0).random((2, 2, 150, 400)) < 0.5)
    operand = keeps if name == "mask" else np.where(keeps, KEY_BIAS, -np.inf)
    check_hidden(backend, inputs, PADDING, **{name: operand})


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_by_position_from_some_queries_and_by_a_mask_from_the_others(hardware, dtype):
    inputs = random_inputs(dtype, seq_q=400, seq_k=400)
    mask = KEY_MASK | ~np.tri(400, dtype=bool)
    check_hidden(hardware, inputs, PADDING, mask=mask, causal=True)


@pytest.mark.parametrize("dim", [32, 192])
@pytest.mark.parametrize("ranged", [False, True])
def test_in_some_of_many_tiles(gpu, dim, ranged, request):
    """A block retries its tiles in between others, and after its last."""
    batch = 40 if request.node.get_closest_marker("emulated") else 1200
    q, k, v = random_inputs("bf16", batch=batch, seq_q=20, seq_k=140, heads=1, dim=dim)
    random = np.random.default_rng(dim)
    keeps = random.random((batch, 140)) < 0.8
    options = {"bias": np.where(keeps, 0, -np.inf).astype(np.float32)[:, None, None]}
    if ranged:
        options["key_range"] = np.int32([[0, end] for end in random.integers(141, size=batch)])
    d_out, _ = random_upstream(q, v)
    results = []
    for garbage in 0, np.nan:
        is_spoiled = ~keeps & (np.arange(batch) % 7 < 4)[:, None]
        k[is_spoiled] = v[is_spoiled] = garbage
        gradients = gpu.run_backward(q, k, v, d_out, deterministic=True, **options)
        results.append([gpu.run(q, k, v, **options)[0], *gradients.values()])
    for clean, spoiled in zip(*results, strict=True):
        assert np.isfinite(spoiled.astype(np.float32)).all()
        np.testing.assert_array_equal(spoiled, clean)


@pytest.mark.parametrize("query", [0, 77, 149])
def test_a_key_that_one_query_sees_is_kept_whatever_it_holds(backend, query):
    q, k, v = random_inputs("bf16", seq_q=150, seq_k=400, kv_heads=1)
    mask = np.broadcast_to(KEYS != 200, (2, 2, 150, 400)).copy()
    mask[:, 1, query] = KEYS == 200
    v[:, 200] = 2.0**70
    out, _ = backend.run(q, k, v, mask=mask)
    np.testing.assert_array_equal(out[:, query, 1], v[:, 200, 0])


def test_under_an_expanded_mask_beside_other_features(hardware):
    inputs = random_inputs("fp16", seq_q=300, seq_k=400, heads=4, kv_heads=2, dim=128)
    options = {
        "mask": np.broadcast_to(KEY_MASK, (2, 4, 300, 400)),
        "bias": np.cos(KEYS * KEYS[:300, None]).astype(np.float16),
        "key_range": np.int32([[3, 400], [0, 390]]),
        "softcap": 3.0,
        "causal": True,
    }
    check_hidden(hardware, inputs, PADDING, **options)


def test_a_key_that_one_head_of_its_group_sees_is_kept(backend):
    inputs = random_inputs("bf16", seq_k=400, heads=2, kv_heads=1)
    mask = np.stack([PADDING, PADDING & (KEYS % 2 == 0)], axis=1)[:, ::-1, None]
    check_hidden(backend, inputs, PADDING, mask=mask.copy())


@pytest.mark.parametrize("seq_q", [1, 4])
@pytest.mark.parametrize("name", ["mask", "bias", "window"])
def test_in_the_decode_kernel(gpu, seq_q, name):
    inputs = random_inputs("bf16", seq_q=seq_q, seq_k=400, heads=4, kv_heads=1)
    mask = KEY_MASK & ((KEYS + np.arange(seq_q)[:, None]) % 3 != 0)
    options = {name: {"mask": mask, "bias": KEY_BIAS, "window": (290, 0)}[name]}
    is_visible = between(110 - seq_q, 400) if name == "window" else PADDING
    check_hidden(gpu, inputs, is_visible, **options)
