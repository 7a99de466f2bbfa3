"""return_max_scores. Its kernels are its own, so the emulator runs only four: a folded Hopper
forward, a paged decode, and the combine of each."""

import numpy as np
import pytest
import reference
from backends import call_of, newest_family, packed_inputs, random_inputs
from caches import latent_cache, normal, place_cache, random_cache, random_queries
from features import ALL_FEATURES, ALL_PACKED_FEATURES, draw_options, draw_scales
from mods import Mod

import tileattn
from tileattn import _core

BOTH = {"return_lse": True, "return_max_scores": True}
SHAPE = _core.Shape("bf16", 1, 2048, 2048, 8, 8, 64, False)


def assert_close(maxima, expected, fp8_mma=False):
    """To the LSE's limit. NaN and -inf must be in the same places."""
    assert (maxima.dtype, maxima.shape) == (np.float32, expected.shape)
    limit = reference.FP8_LSE_LIMIT if fp8_mma else 1e-4
    np.testing.assert_allclose(maxima, expected, rtol=1e-5, atol=limit)


def run(backend, function, *inputs, **options):
    """The three results, and the names of the kernels that ran."""
    placed, results = backend.place_options(options), []
    plans = _core.logged_plans(
        lambda: results.extend(function(*inputs, config=backend.family, **BOTH, **placed))
    )
    return *map(backend.download, results), " ".join(x for plan in plans for x in plan.kernels)


def check(backend, q, k, v, *, extreme=False, **options):
    """Judges all three results, and returns the names of the kernels."""
    function = tileattn.attention_varlen if q.ndim == 3 else tileattn.attention
    _, inputs = backend.place_together(q, k, v)
    out, lse, maxima, kernels = run(backend, function, *inputs, **options)
    fp8_mma = backend.may_use_fp8_mma(q)
    assert_close(maxima, reference.max_scores(q, k, v, **options), fp8_mma)
    reference.judge(q, k, v, out, lse, extreme=extreme, fp8_mma=fp8_mma, **options)
    return kernels


def check_paged(backend, cache, lengths_q, *, spare_rows=0, spoil=None, **options):
    """`spoil` makes the second request bad. Returns the names of the kernels."""
    q, packing = random_queries(cache, lengths_q)
    q = np.concatenate([q, q[:spare_rows]])
    options |= packing | {"causal": True}
    k, v, cu_seqlens_k = cache.gathered()
    expected = reference.max_scores(q, k, v, cu_seqlens_k=cu_seqlens_k, **options)
    if spoil is not None:
        spoil(cache)
        expected[:, slice(*packing["cu_seqlens_q"][1:3])] = np.nan
    inputs = backend.place(q), *place_cache(backend, cache)[1]
    _, lse, maxima, kernels = run(
        backend, tileattn.attention_paged, *inputs, **cache.paging, **options
    )
    assert_close(maxima, expected)
    np.testing.assert_array_equal(np.isnan(maxima), np.isnan(lse))
    return kernels


def lose_a_page(cache):
    cache.page_table[1, 2] = -1


def exceed_the_cache(cache):
    cache.seqlens_k[1] = cache.capacity + 1


@pytest.fixture
def hopper(gpu):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    return gpu.of_family("hopper")


def test_kv_splits_of_flat_rows(hopper):
    inputs = random_inputs("bf16", batch=1, seq_q=64, seq_k=12000, heads=2, kv_heads=1)
    assert "hopper_combine" in check(hopper, *inputs, causal=True)


def test_folded_rows_that_are_not_split(hopper):
    batch = 2 * _core.Gpu.present(0).sm_count
    inputs = random_inputs("bf16", batch=batch, seq_q=16, seq_k=300, heads=8, kv_heads=1)
    kernels = check(hopper, *inputs, causal=True, q_offset=-4)
    assert "folded" in kernels
    assert "combine" not in kernels


@pytest.mark.parametrize("spoil", [None, lose_a_page, exceed_the_cache])
def test_decoding_with_kv_splits(gpu, spoil):
    kernels = check_paged(gpu, random_cache([40, 5000, 0, 700]), [1] * 4, spoil=spoil)
    assert "decode" in kernels
    assert "combine" in kernels


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 9000), (20, 9000), (150, 90), (130, 6500)])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_lengths(hardware, causal, batch_invariant, seq_q, seq_k):
    inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k, heads=2, kv_heads=1)
    check(hardware, *inputs, causal=causal, batch_invariant=batch_invariant)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(0, 70), (70, 0)])
def test_nothing_to_attend(hardware, seq_q, seq_k):
    check(hardware, *random_inputs("bf16", seq_q=seq_q, seq_k=seq_k))


@pytest.mark.parametrize("seq_q", [2, 150])
@pytest.mark.parametrize(
    "features", [["softcap"], ["alibi"], ["sinks", "causal"], ["fp32 bias"], ALL_FEATURES], ids=str
)
def test_features(hardware, features, seq_q):
    inputs = random_inputs("fp16", seq_q=seq_q, seq_k=140, heads=4, kv_heads=2, dim=125)
    check(hardware, *inputs, **draw_options(features, *inputs))


@pytest.mark.parametrize("scale", [-0.2, 0, 1e6])
def test_any_scale(hardware, scale):
    check(hardware, *random_inputs("bf16", seq_k=400), scale=scale, extreme=True)


@pytest.mark.parametrize("level", [-1e9, np.finfo(np.float32).min, -np.inf])
def test_a_huge_bias_on_whole_rows(hardware, level):
    bias = np.zeros((70, 90), np.float32)
    bias[::3] = level
    check(hardware, *random_inputs("bf16"), bias=bias)


def test_a_nan_reaches_only_its_row(hardware):
    q, k, v = random_inputs("bf16")
    q[1, 5, 0, 3] = np.nan
    check(hardware, q, k, v)


def test_functions(hardware):
    inputs = random_inputs("bf16", seq_q=300, seq_k=1500)
    score_mod = Mod(lambda s, b, h, p, j, table: table[j] - 2 * s, normal(np.float32, 1500))
    mask_mod = Mod(lambda b, h, p, j: (j < 1300) & (p % 7 != h))
    check(hardware, *inputs, score_mod=score_mod, mask_mod=mask_mod)


def test_packed_sequences(hardware):
    inputs, packing = packed_inputs("bf16", [70, 0, 5, 140, 9], [90, 3, 0, 200, 9])
    packing["cu_seqlens_q"][-1] -= 4
    check(hardware, *inputs, **packing, **draw_options(ALL_PACKED_FEATURES, *inputs, batch=5))


@pytest.mark.parametrize("lengths_q", [[1, 1, 1], [3, 2, 0], [1, 140, 3]], ids=str)
def test_paged_requests(hardware, lengths_q):
    cache = random_cache([150, 2870, 190])
    check_paged(hardware, cache, lengths_q, spare_rows=2, sinks=np.full(8, 9, np.float32))


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 5000), (20, 5000), (260, 4200)])
def test_fp8(hardware, dtype, seq_q, seq_k):
    q, k, v = random_inputs(dtype, kv_dtype="e4m3", batch=1, seq_q=seq_q, seq_k=seq_k, dim=128)
    check(hardware, q, k, v, **draw_scales(q, 1, 2))


@pytest.mark.parametrize("dim", [64, 512])
def test_a_repeated_key_index_does_not_raise_the_score(hardware, dim):
    inputs = random_inputs("bf16", seq_q=5, heads=16, kv_heads=1, dim=dim)
    indices = np.random.default_rng(0).integers(-5, 90, (2, 5, 100))
    indices[0, 1] = -1
    check(hardware, *inputs, key_indices=indices)


def test_dropout_plays_no_part(hardware):
    inputs = random_inputs("bf16")
    *_, maxima, _ = run(hardware, tileattn.attention, *map(hardware.place, inputs), dropout=0.9)
    assert_close(maxima, reference.max_scores(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("short", {"batch": 64, "seq_q": 40, "seq_k": 30}),
        ("decode", {"seq_q": 2, "seq_k": 9000, "heads": 8, "kv_heads": 2}),
        ("decode", {"seq_q": 1, "seq_k": 3000, "heads": 4, "kv_heads": 1, "dim": 256}),
    ],
    ids=str,
)
def test_the_families_that_cannot_be_named(cuda, kernel, shape):
    assert kernel in check(cuda, *random_inputs("bf16", **shape), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("shape", [(300, 2500, 36), (20, 9000, 1)], ids=["whole", "split"])
def test_long_flat_rows_of_each_width(cuda, family, dim, shape):
    seq_q, seq_k, heads = shape
    inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k, heads=heads, dim=dim)
    check(cuda.of_family(family), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths_q", [[1, 1, 1], [2, 40, 1]], ids=str)
def test_a_latent_cache(cuda, lengths_q):
    check_paged(cuda, latent_cache([150, 2870, 190]), lengths_q)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, "newest", "ampere"])
@pytest.mark.parametrize("spoil", [lose_a_page, exceed_the_cache])
def test_a_bad_request_with_many_queries(cuda, spoil, config):
    cuda.of_family(newest_family() if config == "newest" else config)
    check_paged(cuda, random_cache([150, 287, 190]), [1, 140, 3], spoil=spoil)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 512])
def test_a_key_index_past_the_end(cuda, dim):
    inputs = random_inputs("bf16", seq_q=5, heads=16, kv_heads=1, dim=dim)
    indices = np.random.default_rng(0).integers(0, 90, (2, 5, 40))
    expected = reference.max_scores(*inputs, key_indices=indices)
    indices[1, 3, 7], expected[1, :, 3] = 90, np.nan
    *_, maxima, _ = run(cuda, tileattn.attention, *map(cuda.place, inputs), key_indices=indices)
    assert_close(maxima, expected)


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "copied"])
def test_they_follow_the_output_without_an_lse(framework, step):
    if framework.on_gpu:  # the emulator has this kernel already
        framework.of_family(newest_family())
    q, k, v = random_inputs("bf16", batch=1, seq_q=64, seq_k=12000, kv_heads=1, dim=64 * step)
    inputs = [x[..., ::step] for x in (q, k, v)]
    placed = [*map(framework.place, inputs)]
    results = tileattn.attention(
        *placed, causal=True, return_max_scores=True, config=framework.family
    )
    out, maxima = map(framework.download, results)
    reference.judge(*inputs, out, causal=True)
    assert_close(maxima, reference.max_scores(*inputs, causal=True))


def test_the_flag_must_be_a_bool():
    inputs = random_inputs("fp32")
    with pytest.raises(TypeError, match="return_max_scores is 1, but it must be True or False"):
        tileattn.attention(*inputs, return_max_scores=1)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("mode", ["eager", "staged", "compiled", "exported"])
def test_they_have_no_gradient_and_change_none(place, mode, return_lse):
    torch, options = place.torch, {"causal": True, "deterministic": True}
    arrays = random_inputs("bf16", dim=128)
    arrays = [x[..., ::2] if mode == "staged" else x[..., :64] for x in arrays]
    inputs = tuple(place.place(x).requires_grad_() for x in arrays)

    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return tileattn.attention(
                q, k, v, return_lse=return_lse, return_max_scores=True, **options
            )

    def gradients(results):
        return torch.autograd.grad(sum(x.float().sin().sum() for x in results), inputs)

    attend = Attend()
    if mode == "compiled":
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    elif mode == "exported":
        attend = torch.export.export(attend, inputs).module()
    *results, maxima = attend(*inputs)
    assert not maxima.requires_grad
    assert_close(place.download(maxima), reference.max_scores(*arrays, causal=True))
    plain = tileattn.attention(*inputs, return_lse=True, **options)[: 1 + return_lse]
    torch.testing.assert_close(
        (*results, *gradients(results)), (*plain, *gradients(plain)), rtol=0, atol=0
    )


def test_a_compiled_call_on_a_cache(place):
    cache = random_cache([150, 287, 190])
    q, _ = random_queries(cache, 2)
    inputs, paging = (
        (place.place(q), *place_cache(place, cache)[1]),
        place.place_options(cache.paging),
    )

    def attend(*inputs):
        return tileattn.attention_paged(*inputs, return_max_scores=True, **paging)

    compiled = place.torch.compile(attend, fullgraph=True, backend="aot_eager")
    place.torch.testing.assert_close(compiled(*inputs), attend(*inputs), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["attention", "attention_for_training"])
def test_opcheck(place, name):
    from tileattn._ops.torch import operators

    inputs = [place.place(x).requires_grad_() for x in random_inputs("bf16")]
    operator = getattr(place.torch.ops.tileattn, name + operators.WITH_MAX_SCORES)
    arguments = operators.arguments_of(call_of(*inputs, deterministic=True))
    assert set(place.torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("features", ["max_scores", "paged+max_scores"])
def test_precompile_has_a_word_for_them(features):
    gpu = _core.Gpu.known("sm_80")
    assert all("maxscores" in x for x in _core.plan_for(SHAPE, gpu, None, features).kernels)


def test_the_backward_keeps_its_kernels():
    gpu = _core.Gpu.known("sm_90a")
    plain, own = (_core.plan_for(SHAPE, gpu, None, x, True).kernels for x in ("", "max_scores"))
    assert own == plain
