"""The GPU kernels that visit only the blocks that a mask function leaves."""

import dataclasses

import numpy as np
import pytest
import reference
from backends import kernels_of, newest_family, packed_inputs, random_inputs, random_upstream
from caches import check_paged, judge_paged, random_cache, random_queries, run_paged
from mods import Mod
from test_batch_invariance import QUERIES, Sequence, check_gradients, check_random_cuts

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


def test_blocks_of_64_keys_are_skipped_one_by_one(gpu):
    keep = np.random.default_rng(0).random((1, 2, 4, 11)) < 0.3
    inputs, results = random_inputs("bf16", batch=1, seq_q=250, seq_k=700, heads=2), []
    blocks = tileattn.BlockMask.from_blocks(gpu.place(keep), 64)
    [plan] = _core.logged_plans(lambda: results.extend(gpu.run(*inputs, block_mask=blocks)))
    assert plan.config.B_c == 64 or newest_family() != "hopper"
    reference.judge(*inputs, *results, mask=np.kron(keep, np.ones((64, 64), bool))[..., :250, :700])


@FAMILIES
def test_each_pattern_of_four_small_blocks(gpu, named):
    case = Case(gpu, named, batch=1, seq_q=512, seq_k=512, heads=1)
    bits = np.arange(16).reshape(4, 1, 4, 1) >> np.arange(4).reshape(2, 1, 2) & 1
    table = bits.reshape(8, 8).astype(bool)
    placed = tileattn.captured(gpu.place(table))
    case.function = lambda b, h, p, j: placed[p // 64, j // 64]
    case.mask = np.kron(table, np.ones((64, 64), bool))
    case.check()
    case.check_backward()


def test_the_widest_heads(gpu):
    case = Case(gpu, "newest", batch=1, seq_q=130, seq_k=400, heads=1, dim=512)
    forward, backward = _core.logged_plans(case.check_backward)
    tiled = [name for name in backward.kernels if f"{newest_family()}_" in name]
    assert tiled
    assert all("listed" in name for name in (forward.kernels[-1], *tiled))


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
@pytest.mark.parametrize("dim", [64, 256, 512])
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
@pytest.mark.parametrize("dim", [32, 80, 128, 192, 256, 320, 512])
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (700, None), "softcap": 5.0}])
def test_each_width_with_other_masks(cuda, named, dim, options):
    case = Case(cuda, named, seq_q=700, seq_k=1300, heads=2, kv_heads=1, dim=dim, density=0.7)
    case.check(**options)
    case.check_backward(**options)


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("dim", [64, 256, 512])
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


# A cache


def sinks_and_window(b, h, p, j):
    """In the first request, nothing for heads 4 to 7."""
    return ((j < 4) | (p - j < 100 + 30 * h)) & (b + 3 >= h)


def check_streaming(backend, page_size, seq_q, dtype="bf16", **shape):
    """Gives its kernels. The keys that no query sees hold NaN."""
    lengths = [1100, 35, 700]
    cache = random_cache(lengths, page_size, dtype=dtype, **shape)
    q, options = random_queries(cache, seq_q, dtype="bf16")
    options |= {"causal": True, "mask_mod": Mod(sinks_and_window)}
    dirty = dataclasses.replace(cache, k=cache.k.copy(), v=cache.v.copy())
    for key in range(4, 500):
        dirty.k[cache.slot(0, key)] = dirty.v[cache.slot(0, key)] = np.nan
    results = []
    kernels = kernels_of(lambda: results.extend(run_paged(backend, q, dirty, **options)))
    judge_paged(q, cache, *results, **options)
    return kernels


@pytest.mark.parametrize("page_size", [16, 5])
def test_prefills_beside_decodes(gpu, page_size):
    kernels = check_streaming(gpu, page_size, [200, 1, 3])
    assert f"{newest_family()}_forward" in kernels
    assert "listed" in kernels


def test_a_cache_that_only_the_ampere_family_reads_has_room_for_its_lists(gpu):
    cache = random_cache([9000], 5, dim=128)
    cache.v = np.ascontiguousarray(cache.v.swapaxes(1, 2)).swapaxes(1, 2)
    kernels = kernels_of(lambda: check_paged(gpu, cache, 256, 1, mask_mod=Mod(sinks_and_window)))
    assert "ampere_forward" in kernels
    assert "listed" in kernels


def test_a_short_chunk_is_listed(gpu):
    assert "listed" in check_streaming(gpu, 16, 33)


def test_a_prefill_on_e4m3(gpu):
    assert "listed" in check_streaming(gpu, 16, 70, "e4m3")


@pytest.mark.gpu
@pytest.mark.parametrize("seq_q", [1, 8, 30, 200, [200, 1, 3], [1, 1, 1]], ids=str)
@pytest.mark.parametrize(
    ("page_size", "dtype", "dim"),
    [(None, "bf16", 128), (16, "bf16", 256), (7, "bf16", 96), (16, "e4m3", 128)],
)
def test_each_step_on_each_cache(cuda, seq_q, page_size, dtype, dim):
    check_streaming(cuda, page_size, seq_q, dtype, dim=dim)


@pytest.mark.parametrize("seed", range(3))
def test_a_decode_of_random_blocks(gpu, seed):
    """A request has more steps than a warp classifies at once."""
    keep = np.random.default_rng(seed).random((3, 8, 200)) < [0.02, 0.1, 0.5][seed]
    mask = Mod(lambda b, h, p, j, table: table[b, h, j // 24], keep)
    cache = random_cache([4700, 35, 700])
    assert "decode" in kernels_of(lambda: check_paged(gpu, cache, 2, mask_mod=mask))


# Segments

# It hides whole blocks, the edges of segments, and a whole segment from the longest sequences.
NEAR_AND_FAR = Mod(lambda b, h, p, j: (p - j < 150 + 20 * h) | ((p - j) % 4100 > 3900))


@FAMILIES
def test_lists_change_no_batch_invariant_bit(gpu, named):
    gpu.of_family(newest_family() if named == "newest" else named)
    shape = {"batch": 1, "seq_q": QUERIES, "seq_k": 8500, "heads": 2, "kv_heads": 1}
    options = {"causal": True, "batch_invariant": True, "mask_mod": NEAR_AND_FAR}
    sequence = Sequence(gpu, *(x[0] for x in random_inputs("bf16", **shape)), options)
    assert "listed" in kernels_of(lambda: sequence.check_chunk(slice(20, 120)))
    assert "listed" not in kernels_of(lambda: sequence.check_chunk(slice(60, 70)))


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_nor_in_other_calls(hardware, dim):
    check_random_cuts(hardware, 0, "bf16", dim, {"mask_mod": NEAR_AND_FAR})
    check_gradients(hardware, dim, mask_mod=NEAR_AND_FAR)


def test_long_fp16_rows_are_added_in_segments(gpu):
    inputs = random_inputs("fp16", batch=1, seq_q=70, seq_k=16_500, heads=1)
    gpu.of_family("ampere")
    assert "listed_long" in kernels_of(lambda: gpu.check(*inputs, mask_mod=NEAR_AND_FAR))
