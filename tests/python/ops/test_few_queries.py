"""`attention` with up to 8 queries and many keys, which a GPU gives to the decode kernel."""

import numpy as np
import pytest
from backends import guarded, random_inputs, random_upstream
from features import ALL_FEATURES, draw_options
from reference import judge
from test_features import EACH_FEATURE

import tileattn
from tileattn import _core


def few_queries(dtype="bf16", **shape):
    return random_inputs(dtype, **{"seq_q": 3, "seq_k": 555, "heads": 8, "kv_heads": 2} | shape)


@pytest.mark.parametrize(
    ("shape", "options", "is_decoded"),
    [
        ({"seq_q": 8, "seq_k": 5000}, {}, True),
        ({"seq_k": 5000}, {"batch_invariant": True}, True),
        ({"seq_k": 256}, {}, True),
        ({"batch": 64, "seq_k": 20, "heads": 2}, {}, False),
        ({"dim": 264}, {"batch_invariant": True}, False),
        ({}, {"scale": -1, "batch_invariant": True}, False),
        ({}, {"dropout": 0.5, "batch_invariant": True}, False),
        ({}, {"config": "ampere"}, False),
    ],
)
def test_which_calls_get_its_workspace(gpu, monkeypatch, shape, options, is_decoded):
    workspaces = []
    monkeypatch.setattr(_core, "attention", lambda *arguments: workspaces.append(arguments[-2]))
    tileattn.attention(*map(gpu.place, few_queries(**shape)), **options)
    assert [workspace is not None for workspace in workspaces] == [is_decoded]


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 257), (3, 555), (8, 2000)])
def test_lengths(framework, causal, seq_q, seq_k):
    framework.check(*few_queries(seq_q=seq_q, seq_k=seq_k), causal=causal)


def test_heads_that_are_padded(gpu):
    gpu.check(*few_queries(dim=59))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2, 4, 8, 16])
def test_padding_never_leads_to_kernels_that_need_more_workspace(cuda, batch):
    inputs = few_queries(batch=batch, seq_q=2, seq_k=4096, heads=16, kv_heads=1, dim=60)
    cuda.check(*inputs, key_range=np.int32([[5, 4000]] * batch))


@pytest.mark.parametrize("seed", range(8))
def test_all_features_together(gpu, seed):
    inputs = few_queries("fp16", seq_q=seed + 1, heads=24, dim=128, seed=seed)
    gpu.check(*inputs, **draw_options(ALL_FEATURES, *inputs, seed=seed))


@pytest.mark.gpu
@EACH_FEATURE
def test_a_feature(cuda, features):
    inputs = few_queries()
    cuda.check(*inputs, **draw_options(features, *inputs, seed=1))


def test_a_mask_of_keys_for_each_head(gpu):
    mask = np.ones((2, 8, 1, 555), bool)
    mask[:, np.arange(8), 0, 9 * np.arange(8)] = False
    mask[1, 5] = False
    assert not gpu.check(*few_queries(), mask=mask)[1, :, 5].any()


def test_a_sequence_has_the_same_bits_in_any_batch(gpu):
    q, k, v = few_queries(batch=7, seq_k=1500)
    together = gpu.run(q, k, v, batch_invariant=True)
    alone = gpu.run(q[4:5], k[4:5], v[4:5], batch_invariant=True)
    for of_all, own in zip(together, alone, strict=True):
        np.testing.assert_array_equal(of_all[4:5], own)


def test_keys_outside_the_range_are_never_used(gpu):
    q, *inputs = few_queries(batch=3)
    key_range = np.array([[0, 530], [37, 555], [90, 90]], np.int32)
    clean = gpu.check(q, *inputs, causal=True, key_range=key_range)
    k, v = (guarded(array.shape, array.dtype) for array in inputs)
    for sample, (start, end) in enumerate(key_range):
        k[sample, start:end], v[sample, start:end] = (array[sample, start:end] for array in inputs)
    np.testing.assert_array_equal(gpu.run(q, k, v, causal=True, key_range=key_range)[0], clean)


def test_tied_huge_logits_weigh_alike_in_pieces_of_any_length(gpu):
    q, k, v = few_queries(seq_k=257)  # whose last piece is one key
    q[...] = k[...] = 2**14
    out, _ = gpu.run(q, k, v)
    means = v.astype(float).mean(axis=1, keepdims=True).repeat(4, axis=2)
    np.testing.assert_allclose(out.astype(float), np.broadcast_to(means, out.shape), atol=2e-3)


@pytest.mark.parametrize("sink", [-np.inf, -1e30, -200, 200, 1e30])
def test_sinks_of_any_size(gpu, sink):
    sinks = np.array([sink, 1] * 4, np.float32)
    gpu.check(*few_queries(), causal=True, q_offset=np.array([-2, 500]), sinks=sinks)


def test_nan_reaches_only_the_rows_that_use_it(gpu):
    q, k, v = few_queries()
    q[0, 1, 2, 5] = k[1, 554, 0, 5] = np.nan
    out, lse = gpu.run(q, k, v, causal=True)
    judge(q, k, v, out, lse, causal=True)
    assert np.isnan(out).any(axis=-1).sum() == 1 + 4


def test_the_backward_agrees_with_its_results(gpu, causal):
    gpu.check_backward(*few_queries(), causal=causal)


@pytest.mark.parametrize("size", [32, 2**16])
def test_the_backward_gives_a_dominant_key_all_the_weight(gpu, size):
    q, k, v = few_queries(heads=2)
    q[...], k[...], k[:, 300] = size, -size * 17 / 16, -size
    # Sums of whole numbers are exact in any order, so that the true zeros can be met.
    d_out, v = np.rint(random_upstream(q, v)[0]), np.rint(v)
    gradients = gpu.check_backward(q, k, v, d_out, extreme=True)
    np.testing.assert_array_equal(gradients["d_v"][:, 300], d_out.astype(np.float32).sum(axis=1))


@pytest.mark.gpu
def test_a_graph_follows_the_range_of_keys(cuda):
    torch = cuda.torch
    inputs = [*map(cuda.place, few_queries(seq_k=4000))]
    key_range = torch.tensor([[0, 300], [5, 6]], device="cuda")
    tileattn.attention(*inputs, key_range=key_range)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tileattn.attention(*inputs, key_range=key_range)
    key_range[:, 1] += 3000
    graph.replay()
    assert out.equal(tileattn.attention(*inputs, key_range=key_range))
