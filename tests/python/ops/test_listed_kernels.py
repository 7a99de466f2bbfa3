"""The GPU kernels that visit only a mask function's blocks, against the same mask as a tensor."""

import numpy as np
import pytest
import reference
from backends import newest_family, packed_inputs, random_inputs, random_upstream

import tileattn
from tileattn import _core
from tileattn._functions.tracing import trace_mask


def blocks_and_band(table):
    """Whole blocks of 64 by a table for each head, and a band whose edges cut through blocks."""
    return lambda b, h, p, j: table[h, p // 64, j // 64] | ((abs(p - j) < 40) & (p % 256 < 200))


class Case:
    def __init__(self, backend, family, *, seq_q, seq_k, dim=64, density=0.3, **shape):
        self.backend = backend.of_family(newest_family() if family == "newest" else family)
        self.inputs = random_inputs("bf16", seq_q=seq_q, seq_k=seq_k, dim=dim, **shape)
        heads = self.inputs[0].shape[2]
        coarse = np.random.default_rng(0).random((heads, seq_k // 128 + 1, seq_k // 128 + 1))
        table = np.kron(coarse < density, np.ones((2, 2), bool))
        table[:, :, 2:3] = table[:, 6:8] = False  # half a block, and rows that may see nothing
        h, p, j = np.ix_(range(heads), range(seq_k - seq_q, seq_k), range(seq_k))
        self.mask = blocks_and_band(table)(0, h, p, j)
        self.like = backend.place(self.inputs[0])
        self.function = blocks_and_band(tileattn.captured(backend.place(table)))

    def check(self, **options):
        results = []

        def run():
            results.extend(self.backend.run(*self.inputs, mask_mod=self.function, **options))

        [plan] = _core.logged_plans(run)
        assert "listed" in plan.kernels[-1]
        reference.judge(*self.inputs, *results, mask=self.mask, **options)

    def check_backward(self, inputs=None, **options):
        """The `inputs` stand in for the case's own, but only in the kernels."""
        d_out, _ = random_upstream(self.inputs[0], self.inputs[2])
        trace = trace_mask("mask_mod", self.function, self.like)
        gradients = self.backend.run_backward(
            *inputs or self.inputs, d_out, mask_mod=trace, **options
        )
        options.pop("deterministic", None)
        reference.judge_gradients(*self.inputs, d_out, gradients, mask=self.mask, **options)
        return gradients


FAMILIES = pytest.mark.parametrize("named", ["newest", "ampere"])


@FAMILIES
@pytest.mark.parametrize(("seq_q", "seq_k"), [(650, 650), (130, 700)])
def test_hidden_full_and_partial_blocks(gpu, named, seq_q, seq_k):
    case = Case(gpu, named, batch=1, seq_q=seq_q, seq_k=seq_k, heads=2, kv_heads=1)
    case.check_backward()
    case.check_backward(deterministic=True)


@FAMILIES
def test_keys_that_no_query_sees_may_hold_nan(gpu, named):
    case = Case(gpu, named, batch=1, seq_q=100, seq_k=700, heads=1)
    unseen = ~case.mask.any((0, 1))
    assert unseen[128:192].all()
    q, k, v = (each.copy() for each in case.inputs)
    k[:, unseen] = v[:, unseen] = np.nan
    case.check_backward((q, k, v))


def band(b, h, p, j):
    return (j < 5) | ((p - j <= 150 + 90 * b) & (j <= p + 30 * h))


def band_of_each(offsets, heads):
    """Of each sequence: its rows of q, its rows of k, and its mask."""
    spans = (map(slice, each, each[1:]) for each in offsets.values())
    for b, (rows, keys) in enumerate(zip(*spans, strict=True)):
        seq_q, seq_k = rows.stop - rows.start, keys.stop - keys.start
        yield rows, keys, band(b, *np.ix_(range(heads), range(seq_k - seq_q, seq_k), range(seq_k)))


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 256])
def test_each_packed_sequence_has_its_own_lists(cuda, named, deterministic, dim):
    cuda.of_family(newest_family() if named == "newest" else named)
    (q, k, v), offsets = packed_inputs(
        "bf16", [300, 0, 1, 450, 130], [300, 9, 140, 600, 70], heads=2, dim=dim
    )
    d_out, trace = random_upstream(q, v)[0], trace_mask("mask_mod", band, cuda.place(q))
    found = cuda.run_backward(
        q, k, v, d_out, mask_mod=trace, deterministic=deterministic, **offsets
    )
    for rows, keys, mask in band_of_each(offsets, 2):
        own = {name: x[None, rows if name == "d_q" else keys] for name, x in found.items()}
        arrays = q[None, rows], k[None, keys], v[None, keys], d_out[None, rows]
        reference.judge_gradients(*arrays, own, mask=mask)


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("causal", [False, True])
def test_a_range_of_keys_moves_no_index(cuda, named, causal):
    case = Case(cuda, named, seq_q=500, seq_k=900)
    options = {"key_range": np.int32([[70, 900], [333, 777]]), "causal": causal}
    case.check(**options)
    case.check_backward(**options)


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("dim", [32, 80, 128, 192, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (700, None), "softcap": 5.0}])
def test_each_width_with_other_masks(cuda, named, dim, options):
    case = Case(cuda, named, seq_q=700, seq_k=1300, heads=2, kv_heads=1, dim=dim, density=0.7)
    case.check(**options)
    case.check_backward(**options)


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("dim", [64, 256])
def test_a_mask_tensor_that_many_heads_share_is_listed(cuda, named, dim):
    torch = cuda.torch
    options = {"config": newest_family() if named == "newest" else named}
    q, k, v, d_out = torch.randn(4, 2, 2100, 8, dim, dtype=torch.bfloat16, device="cuda")
    index = torch.arange(2100, device="cuda")
    mask = (index // 700 == index[:, None] // 600) & (torch.rand(2, 1, 2100, 2100).cuda() < 0.9999)
    leaves = [each.requires_grad_() for each in (q, k, v)]

    def results_with(own):
        out = tileattn.attention(*leaves, mask=own, **options)
        return out, *torch.autograd.grad(out, leaves, d_out)

    assert "listed" in _core.logged_plans(lambda: results_with(mask))[0].kernels[-1]
    unshared = mask.expand(-1, 8, -1, -1).contiguous()
    for found, expected in zip(results_with(mask), results_with(unshared), strict=True):
        assert (found - expected).float().norm() < 0.006 * expected.float().norm()


@pytest.mark.gpu
def test_deterministic_gradients_repeat(cuda):
    case = Case(cuda, "newest", batch=1, seq_q=2000, seq_k=2000, heads=1, dim=128)
    first, second = (case.check_backward(deterministic=True) for _ in range(2))
    for name, gradient in first.items():
        assert gradient.tobytes() == second[name].tobytes()


@pytest.mark.gpu
def test_more_partial_blocks_than_bitmaps(cuda):
    """Each query sees the keys of its own parity, so the halves are two problems without a mask."""
    torch, length = cuda.torch, 16384
    q, k, v, d_out = torch.randn(4, 1, length, 1, 64, dtype=torch.bfloat16, device="cuda")
    leaves = [each.requires_grad_() for each in (q, k, v)]
    out = tileattn.attention(*leaves, mask_mod=lambda b, h, p, j: (p - j) % 2 == 0)
    halves = [each.view(length // 2, 2, 1, 64).transpose(0, 1) for each in leaves]
    wanted = tileattn.attention(*halves).transpose(0, 1).reshape(out.shape)
    ours, theirs = ([x, *torch.autograd.grad(x, leaves, d_out)] for x in (out, wanted))
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).float().norm() < 0.006 * expected.float().norm()
