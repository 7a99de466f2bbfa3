"""Gradients that need more of the forward than its rounded output and LSE."""

import ml_dtypes
import numpy as np
import pytest
import reference
from backends import made_alike, packed_inputs, random_inputs, random_upstream

import tileattn

LOWEST = float(np.finfo(np.float32).min)


def relative_errors(gradients, expected):
    return {
        name: np.linalg.norm(gradients[name].astype(float) - exact) / np.linalg.norm(exact)
        for name, exact in expected.items()
    }


@pytest.mark.parametrize("fill", [-1e9, LOWEST, 1e30])
def test_four_keys_under_one_huge_bias_share_the_gradient(hardware, fill):
    q, k, v = random_inputs("bf16", batch=1, seq_q=1, seq_k=4, heads=1)
    bias = np.full(4, fill, np.float32)
    gradients = hardware.run_backward(q, k, v, np.ones_like(q), bias=bias)
    np.testing.assert_array_equal(gradients["d_v"], 0.25)


@pytest.mark.parametrize("shape", [(), (2, 2, 1, 1), (70, 1)], ids=str)
def test_a_bias_that_all_keys_share_moves_only_the_lse(gpu, family, shape):
    q, k, v = (made_alike(x, 1 / 16) for x in random_inputs("bf16", seq_k=140))
    d_out, d_lse = random_upstream(q, v)
    d_lse = np.rint(d_lse)  # which keeps its sums exact
    bias = np.full(shape, 0.5, q.dtype)
    actual = gpu.run_backward(q, k, v, d_out, d_lse=d_lse, bias=bias, config=family)["d_bias"]
    expected = reference.gradients(q, k, v, d_out, d_lse, bias=bias)["d_bias"]
    np.testing.assert_allclose(actual.astype(float), expected, atol=1e-4)


def test_a_part_of_a_merge_gets_its_own_share_of_such_a_bias(backend):
    q, k, v = random_inputs("bf16", seq_k=280)
    d_out, d_lse = random_upstream(q, v)
    bias = np.zeros((70, 1), q.dtype)
    out, lse = reference.attention(q, k, v)
    merged = out.astype(q.dtype, order="C"), lse.astype(np.float32)
    part = backend.run_backward(
        q, k[:, :140], v[:, :140], d_out, d_lse=d_lse, bias=bias, results=merged
    )
    of_scores = reference.gradients(q, k, v, d_out, d_lse, bias=np.zeros((70, 280)))["d_bias"]
    expected = {"d_bias": of_scores[:, :140].sum(axis=1, keepdims=True)}
    assert relative_errors(part, expected)["d_bias"] < 1e-2


def test_a_float64_bias_beyond_float32_stays_finite(framework):
    q, k, v = random_inputs("bf16", batch=1, seq_q=2, seq_k=4, heads=1)
    bias = np.repeat([[np.finfo(np.float64).min], [-np.inf]], 4, axis=1)
    gradients = framework.run_backward(q, k, v, np.ones_like(q), bias=bias)
    np.testing.assert_array_equal(gradients["d_v"], 0.25)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "fill"),
    [
        ("bf16", np.float32, -1e9),
        ("bf16", ml_dtypes.bfloat16, ml_dtypes.finfo(ml_dtypes.bfloat16).min),
        ("fp16", np.float32, LOWEST),
    ],
)
def test_a_causal_mask_of_finite_numbers_with_left_padding(hardware, dim, dtype, bias_dtype, fill):
    q, k, v = random_inputs(dtype, seq_q=300, seq_k=300, dim=dim)
    is_token = np.arange(300) >= np.reshape([150, 7], (2, 1, 1, 1))
    bias = np.where(np.tri(300, dtype=bool) & is_token, 0, fill).astype(bias_dtype)
    hardware.check_backward(q, k, v, bias=bias)


@pytest.mark.parametrize("size", [1024, 90000, 1e15])
def test_tied_huge_logits_share_the_gradient(backend, causal, size):
    q, k, v = random_inputs("bf16", seq_q=150, seq_k=200)
    q[...] = k[...] = size
    d_out, _ = random_upstream(q, v)
    gradients = backend.run_backward(q, k, v, d_out, causal=causal)
    uniform = reference.gradients(0 * q, 0 * k, v, d_out, causal=causal)
    assert relative_errors(gradients, {"d_v": uniform["d_v"]})["d_v"] < 5e-3
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize("offset", [2**12, -(2**17)])
def test_a_huge_offset_of_all_scores_changes_no_probability(backend, causal, offset):
    q, k, v = random_inputs("bf16", seq_k=200)
    q, k = np.rint(q), np.rint(k)  # which keeps the scores exact
    q[..., 0], k[..., 0] = 32, 0
    d_out, _ = random_upstream(q, v)
    expected = reference.gradients(q, k, v, d_out, causal=causal, scale=0.11)
    k[..., 0] = offset
    gradients = backend.run_backward(q, k, v, d_out, causal=causal, scale=0.11)
    del expected["d_q"]
    assert max(relative_errors(gradients, expected).values()) < 1e-2


@pytest.mark.parametrize("dim", [40, 128, 256, 512])
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 1e11}, {"bias": np.ones(300, np.float32)}],
    ids=["plain", "softcap", "bias"],
)
def test_both_directions_compute_a_huge_score_to_the_same_bit(hardware, dim, options):
    q, k, v = random_inputs("bf16", seq_k=300, dim=dim)
    q[...], k[...] = q * 2.0**16, k * 2.0**16
    gradients = hardware.run_backward(q, k, v, np.ones_like(q), **options)
    np.testing.assert_allclose(gradients["d_v"].astype(float).sum(axis=1), q.shape[1], rtol=1e-3)


def test_a_sink_that_ties_with_huge_logits_counts_as_one_key(hardware):
    q, k, v = random_inputs("bf16", seq_k=3)
    options = {"bias": np.full(3, -1e9, np.float32), "sinks": np.full(2, -1e9, np.float32)}
    hardware.check(q, k, v, **options)
    hardware.check_backward(q, k, v, **options)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_alike_tokens(backend, packed):
    if packed:
        inputs, options = packed_inputs("bf16", [300, 0, 77])
        options["deterministic"] = True
    else:
        inputs, options = random_inputs("bf16", seq_q=300, seq_k=300), {}
    check_no_worse_than_plain_attention(backend, inputs, causal=True, **options)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("dim", "dim_v"), [(32, 32), (40, 59), (192, 128), (256, 256), (512, 320)])
def test_alike_tokens_at_any_width(hardware, dtype, dim, dim_v):
    inputs = random_inputs(dtype, batch=1, seq_q=130, seq_k=700, dim=dim, dim_v=dim_v)
    check_no_worse_than_plain_attention(hardware, inputs)


def test_alike_tokens_with_one_query(hardware):
    check_no_worse_than_plain_attention(
        hardware, random_inputs("bf16", batch=9, seq_q=1, seq_k=900)
    )


def test_outputs_that_are_subnormal_in_fp16(backend):
    q, k, v = random_inputs("fp16", seq_k=200)
    d_out, _ = random_upstream(q, v)
    v = (made_alike(v).astype(float) * 1e-5).astype(v.dtype)
    backend.check_backward(q, k, v, 1000 * d_out, gaussian=False)


def test_few_keys_whose_terms_cancel(backend, causal, request):
    random = np.random.default_rng(request.config.getoption("random_seed"))
    for _ in range(request.config.getoption("random_problems")):
        seq_q, seq_k = random.choice([1, 2, 5, 33]), random.choice([2, 3, 9, 40])
        q, k, v, d_out = (
            random.standard_normal((1, n, 1, 64)) for n in (seq_q, seq_k, seq_k, seq_q)
        )
        q, k, v = (
            x * random.choice([1, 1, 4, 1 / 16, 1 / 256])
            + random.choice([0, 1, 32]) * random.standard_normal(64)
            for x in (q, k, v)
        )
        inputs = (x.astype(ml_dtypes.bfloat16) for x in (q, k, v, d_out))
        backend.check_backward(*inputs, causal=causal, gaussian=False, lucky=True)


def check_no_worse_than_plain_attention(backend, inputs, **options):
    q, k, v = map(made_alike, inputs)
    d_out, _ = random_upstream(q, v)
    gradients = backend.check_backward(q, k, v, d_out, gaussian=False, **options)
    expected = reference.gradients(q, k, v, d_out, **options)
    plain = reference.gradients(q, k, v, d_out, **options, **reference.plain_in(q.dtype.type))
    plain = {name: gradient.astype(q.dtype) for name, gradient in plain.items()}
    errors, plain_errors = (relative_errors(x, expected) for x in (gradients, plain))
    assert all(errors[name] <= 1.1 * plain_errors[name] for name in errors), (errors, plain_errors)


def test_a_backward_without_saved_state_gives_the_same_bits(backend):
    q, k, v = map(made_alike, random_inputs("bf16", seq_q=150))
    q[0, 100:] *= 4096
    d_out, d_lse = random_upstream(q, v)
    options = {"causal": True, "deterministic": True, "batch_invariant": True}
    expected = backend.run_backward(q, k, v, d_out, d_lse=d_lse, **options)
    results = [result.copy() for result in backend.run(q, k, v, **options)]
    gradients = backend.run_backward(q, k, v, d_out, d_lse=d_lse, results=results, **options)
    for name, gradient in gradients.items():
        np.testing.assert_array_equal(gradient, expected[name], name)


def test_autograd_keeps_less_than_one_more_output(place):
    torch = place.torch
    inputs = [place.place(x).requires_grad_() for x in random_inputs("bf16")]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes), lambda x: x):
        out, lse = tileattn.attention(*inputs, return_lse=True)
    assert sum(kept) - sum(x.nbytes for x in (*inputs, out, lse)) == out.numel() + 8 * lse.numel()


@pytest.mark.parametrize("key", [3, 200, 399])
def test_one_key_that_dominates_every_row(backend, key):
    """Its probability is not 1 where the running max lags behind, and so is rounded."""
    q, k, v = random_inputs("bf16", batch=1, seq_q=150, seq_k=400, heads=1)
    k[...] = k / 16
    k[..., 0] = 0
    k[:, key, :, 0] = 8
    q[..., 0] = np.linspace(11, 13, 150).reshape(-1, 1)
    d_out, _ = random_upstream(q, v)
    d_q = backend.run_backward(q, k, v, d_out)["d_q"].astype(float)
    error = abs(d_q - reference.gradients(q, k, v, d_out)["d_q"]).max()
    # That rounding would shift delta, and with it dQ, by up to 1/256 of dO · V.
    assert error < abs(d_out.astype(float) @ v[0, key, 0].astype(float)).max() / 2048


@pytest.mark.gpu
@pytest.mark.parametrize("seq_q", [70, 300])
def test_saving_for_the_backward_changes_no_bit(cuda, causal, seq_q):
    torch = cuda.torch
    q, k, v = torch.randn(3, 2, seq_q, 2, 128, dtype=torch.bfloat16, device="cuda") * 2
    options = {"causal": causal, "batch_invariant": True}
    inferred = tileattn.attention(q, k, v, **options)
    assert torch.equal(tileattn.attention(q.requires_grad_(), k, v, **options), inferred)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_small_slopes_of_a_softcap_survive_in_fp16(backend, dim):
    """P times the slope is below fp16's range here, but dS is not, as under a loss scale."""
    q, k, v = random_inputs("fp16", heads=1, dim=dim)
    q[..., 0] = k[..., 0] = 3 * dim**0.25
    options = {"softcap": 4.0, "sinks": np.float32([20])}
    d_out = 4096 * random_upstream(q, v)[0]
    gradients = backend.run_backward(q, k, v, d_out, **options)
    expected = reference.gradients(q, k, v, d_out, **options)
    assert relative_errors(gradients, {"d_k": expected["d_k"]})["d_k"] < 0.05


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_beyond_the_softcap_keep_their_small_gradients(backend, dim, sign):
    """Every score is about six times the cap, where 1 - tanh² is 2e-5."""
    q, k, v = random_inputs("bf16", dim=dim)
    offset = (12 / dim**0.5) ** 0.5
    q, k = (q / 8 + offset).astype(q.dtype), (k / 8 + sign * offset).astype(k.dtype)
    backend.check_backward(q, k, v, softcap=2.0, gaussian=False)
