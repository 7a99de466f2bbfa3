"""Latent attention, whose values are the first columns of its keys, and heads of 512."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
from backends import kernels_of, newest_family, packed_inputs, random_inputs
from caches import check_paged, latent_cache, random_cache, random_queries, run_paged
from test_batch_invariance import assert_same_bits

import tileattn


def latent_inputs(dtype="bf16", dim=576, dim_v=512, **shape):
    q, k, _ = random_inputs(dtype, kv_heads=1, dim=dim, dim_v=8, **shape)
    return q, k, k[..., :dim_v]


def heads_for(backend, heads):
    """The Ampere family has a tile for each head, so more of them reach nothing new."""
    return min(heads, 4) if backend.family == "ampere" else heads


@pytest.mark.parametrize(("heads", "seq_q"), [(1, 1), (16, 1), (16, 5), (40, 2), (128, 1)])
def test_decode(backend, heads, seq_q):
    check_paged(backend, latent_cache([700, 5, 64, 129]), seq_q, heads_for(backend, heads))


@pytest.mark.parametrize("page_size", [1, 7, 16, 32, 48, 256, None])
def test_any_page_size(backend, page_size):
    check_paged(backend, latent_cache([333, 70], page_size), 2, 16, window=(150, 0))


@pytest.mark.parametrize(
    ("cache_dtype", "dim", "dim_v"),
    [("fp16", 576, 512), ("e4m3", 576, 512), ("bf16", 512, 512), ("e4m3", 320, 256)],
)
def test_dtypes_and_dims(backend, cache_dtype, dim, dim_v):
    cache = latent_cache([400, 90], dim=dim, dim_v=dim_v, dtype=cache_dtype)
    scales = {"k_scale": 0.7, "v_scale": 0.7} if cache_dtype == "e4m3" else {}
    check_paged(backend, cache, 1, 8, **scales)


@pytest.mark.parametrize("dim", [512, 576])
def test_short_and_long_requests_on_an_e4m3_cache(backend, dim):
    cache = latent_cache([1, 0, 64, 65, 700, 130] * 2, 16, dim=dim, dtype="e4m3")
    check_paged(backend, cache, [1, 1, 3, 1, 9, 2] * 2, heads_for(backend, 24))


def test_stale_rows_are_cleared_only_once_their_scores_are_made(backend):
    check_paged(
        backend, latent_cache([333, 129, 5, 70], dim=512), 2, heads_for(backend, 64), causal=False
    )


def test_the_values_and_their_scale_must_be_given():
    cache = latent_cache([40], dtype="e4m3")
    q, _ = random_queries(cache, 1, 4)
    with pytest.raises(ValueError, match="k_scale must be given as v_scale too"):
        tileattn.attention_paged(q, cache.k, cache.v, k_scale=0.1, **cache.paging)
    with pytest.raises(TypeError, match=r"pass k_cache\[..., :dim_v\]"):
        tileattn.attention_paged(q, cache.k, None, **cache.paging)


def test_a_mixed_batch_with_sinks(backend):
    sinks = np.linspace(-2, 6, 12, dtype=np.float32)
    check_paged(backend, latent_cache([300, 520, 9, 40]), [1, 37, 0, 3], 12, sinks=sinks)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
@pytest.mark.parametrize("page_size", [5, 16])
def test_a_cache_with_values_of_its_own(backend, page_size, dtype):
    cache = random_cache([270, 30, 65], page_size, dtype=dtype, dim=576, dim_v=512)
    check_paged(backend, cache, 3, 4, window=(200, 0))


def test_dense_prefill(backend, causal):
    backend.check(*latent_inputs(batch=1, seq_q=150, seq_k=290, heads=2), causal=causal)


def test_packed_prefill(backend):
    (q, k, _), offsets = packed_inputs("bf16", [70, 3, 20], [70, 200, 0], kv_heads=1, dim=576)
    backend.check(q, k, k[..., :512], causal=True, **offsets)


def test_a_mask_hides_nan_in_a_latent_key(backend):
    q, k, v = latent_inputs(batch=1, seq_q=20, seq_k=200)
    mask = np.arange(200) % 7 != 3
    expected = backend.check(q, k, v, mask=mask)
    k[:, ~mask] = np.nan
    np.testing.assert_array_equal(backend.run(q, k, v, mask=mask)[0], expected)


def test_a_missing_page_spoils_only_its_request(gpu):
    cache = latent_cache([130, 130])
    cache.page_table[1, 1] = -1
    out, _ = run_paged(gpu, random_queries(cache, 1, 16)[0], cache)
    assert np.isnan(out[1]).all()
    assert not np.isnan(out[0]).any()


def test_hopper_reads_the_cache_once(gpu):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    assert "latent" in kernels_of(lambda: check_paged(gpu, latent_cache([100]), 1, 16))


def test_a_row_has_the_same_bits_in_a_prefill_a_decode_and_any_batch(backend):
    options = {"causal": True, "batch_invariant": True}
    cache = latent_cache([2048 + 70, 100])
    q, _ = random_queries(cache, 80, 2)
    keys = cache.gathered()[0][None, : cache.seqlens_k[0]]
    out, lse = backend.run(q[:1], keys, keys[..., :512], **options)
    for row in (79, 9, 8):
        shorter = dataclasses.replace(cache, seqlens_k=cache.seqlens_k - np.int32(79 - row))
        step = run_paged(backend, q[:, [row]], shorter, **options)
        assert_same_bits([x[:1] for x in step], (out[:, [row]], lse[..., [row]]), f"row {row}")


@pytest.mark.parametrize("by_slots", [False, True])
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_append_takes_no_values(backend, dtype, by_slots):
    cache = latent_cache([70, 3], 16, dtype=dtype)
    new = np.float32(random_queries(cache, 2, 1)[0]).astype(cache.k.dtype)
    places = [cache.slot(r, n - back) for r, n in enumerate(cache.seqlens_k) for back in (2, 1)]
    expected = cache.k.copy()
    expected[tuple(np.array(places).T)] = new.reshape(4, 1, -1)
    tokens = new.astype(random_queries(cache, 1)[0].dtype)
    paging = cache.paging
    if by_slots:
        tokens = tokens.reshape(4, 1, -1)
        paging = {"slots": np.int64([16 * page + row for page, row in places])}
    placed = backend.place(cache.k)
    tileattn.append_kv(placed, None, backend.place(tokens), None, **backend.place_options(paging))
    np.testing.assert_array_equal(np.float32(backend.download(placed)), np.float32(expected))


def test_append_refuses_half_a_pair():
    cache, token = np.zeros((1, 4, 1, 16), np.float32), np.ones((1, 1, 1, 16), np.float32)
    lengths = np.int32([1])
    with pytest.raises(TypeError, match="only one of v_cache and v is None"):
        tileattn.append_kv(cache, None, token, token, seqlens_k=lengths)
    with pytest.raises(ValueError, match="for a latent cache, give no v_cache"):
        tileattn.append_kv(cache, cache[..., :8], token, token[..., :8], seqlens_k=lengths)
    with pytest.raises(ValueError, match="v_scale is given, but there is no v"):
        tileattn.append_kv(cache, None, token, None, seqlens_k=lengths, v_scale=2.0)
    assert not cache.any()


def test_a_gpu_has_no_gradients_beyond_512_columns(gpu):
    with pytest.raises(ValueError, match="gradients only up to 512"):
        gpu.check_backward(*latent_inputs(seq_q=4, seq_k=4))


def test_the_example_agrees_with_the_expanded_form(place, monkeypatch, capsys):
    example = Path(__file__).parents[3] / "examples" / "latent_decode.py"
    small = ["--prompt", "150", "--steps", "5"] if place.device == "cpu" else []
    monkeypatch.setattr("sys.argv", [str(example), "--device", place.device, *small])
    runpy.run_path(str(example), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 2**-7  # a few roundings to bf16
