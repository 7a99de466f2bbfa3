"""flex_attention and create_block_mask against PyTorch's own."""

import inspect

import numpy as np
import pytest
from reference import NORM_LIMITS

import tileattn

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("torch.nn.attention.flex_attention")
ours = tileattn.torch

SEQ_Q, SEQ_K = 150, 280


def is_kept(b, h, q_idx, kv_idx):
    return (kv_idx <= q_idx + 5 * b) | (kv_idx == 200 + h)


def make_inputs(kv_batch=2, kv_heads=2):
    torch.manual_seed(0)
    shapes = [(2, 2, SEQ_Q, 16), *[(kv_batch, kv_heads, SEQ_K, 16)] * 2, (2, SEQ_Q + SEQ_K)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def biased_by(table):
    return lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx - kv_idx + SEQ_K]


def plain(q, k, v, table, kept):
    """(out, lse) in float64."""
    b, h, i, j = torch.meshgrid(*map(torch.arange, (2, 2, SEQ_Q, SEQ_K)), indexing="ij")
    scores = biased_by(table)(q.double() @ k.double().mT / 4, b, h, i, j)
    scores = scores.masked_fill(~kept(b, h, i, j), -torch.inf)
    return (scores.softmax(-1) @ v.double()).float(), scores.logsumexp(-1).float()


def assert_like_plain(attend, inputs, block_mask, kept=is_kept):
    def with_gradients(out, lse):
        return out, lse, *torch.autograd.grad(out.sin().sum() + lse.sin().sum(), inputs)

    *qkv, table = inputs
    request = theirs.AuxRequest(lse=True)
    out, aux = attend(*qkv, biased_by(table), block_mask, enable_gqa=True, return_aux=request)
    assert aux.max_scores is None
    both = with_gradients(out, aux.lse), with_gradients(*plain(*inputs, kept))
    for actual, expected in zip(*both, strict=True):
        assert (actual - expected).norm() <= 2 * NORM_LIMITS[np.float32] * expected.norm()


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signature_is_pytorchs(name):
    own, original = (
        inspect.signature(getattr(x, name)).parameters.values() for x in (ours, theirs)
    )
    pairs = zip(own, original, strict=False)  # older versions have fewer
    assert all((a.name, a.kind, a.default) == (b.name, b.kind, b.default) for a, b in pairs)
    assert len(own) >= len(original)


def test_a_program_changes_only_the_modules_name():
    from tileattn.torch import AuxRequest, BlockMask, and_masks

    assert (AuxRequest, BlockMask, and_masks) == (
        theirs.AuxRequest,
        theirs.BlockMask,
        theirs.and_masks,
    )
    assert not hasattr(ours, "create_nothing")


@pytest.mark.parametrize("maker", [ours, theirs], ids=["ours", "theirs"])
@pytest.mark.parametrize(("kv_batch", "kv_heads"), [(2, 2), (1, 1)])
def test_results_and_gradients(maker, kv_batch, kv_heads):
    mask = maker.create_block_mask(
        theirs.and_masks(is_kept, theirs.noop_mask), 2, 2, SEQ_Q, SEQ_K, "cpu"
    )
    assert_like_plain(ours.flex_attention, make_inputs(kv_batch, kv_heads), mask)


@pytest.mark.parametrize(("batch", "heads"), [(None, 2), (2, None)])
def test_a_mask_for_one_sequence_or_head_follows_its_function_in_the_others(batch, heads):
    def kept(b, h, q_idx, kv_idx):
        return kv_idx < 128 + 100 * b - 70 * h

    mask = ours.create_block_mask(kept, batch, heads, SEQ_Q, SEQ_K, "cpu")
    assert_like_plain(ours.flex_attention, make_inputs(), mask, kept)


def test_a_mask_from_an_evaluation_serves_training():
    with torch.inference_mode():
        mask = ours.create_block_mask(is_kept, 2, 2, SEQ_Q, SEQ_K, "cpu")
    assert_like_plain(ours.flex_attention, make_inputs(), mask)


def test_our_block_mask_has_the_attributes_of_pytorchs():
    own, original = (
        x.create_block_mask(is_kept, None, 2, SEQ_Q, SEQ_K, "cpu") for x in (ours, theirs)
    )
    own = own.to("cpu")
    for name in ("shape", "seq_lengths", "BLOCK_SIZE", "mask_mod"):
        assert getattr(own, name) == getattr(original, name)
    assert own.numel() == original.numel()
    torch.testing.assert_close(own.to_dense(), original.to_dense())
    # torch 2.11 divides whole blocks by the scores that exist, and so says -56% here.
    assert own.sparsity() == pytest.approx(100 * (original.to_dense() == 0).double().mean().item())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_decoding_with_a_row_of_blocks(is_compiled):
    q, k, v, table = (tensor.detach() for tensor in make_inputs())
    whole = ours.create_block_mask(is_kept, 2, 2, SEQ_Q, SEQ_K, "cpu")

    def decode(position):
        mask = whole[:, :, position // whole.BLOCK_SIZE[0]]
        mask.mask_mod = lambda b, h, i, j: whole.mask_mod(b, h, i + position[0], j)
        mask.seq_lengths = 1, SEQ_K
        return ours.flex_attention(q[:, :, position], k, v, block_mask=mask)

    if is_compiled:
        decode = torch.compile(decode, fullgraph=True, backend="aot_eager")
    expected, _ = plain(q, k, v, 0 * table, is_kept)
    for position in torch.tensor([[5], [140]]):
        torch.testing.assert_close(decode(position), expected[:, :, position])


def test_parts_of_our_block_mask():
    q, k, v, table = inputs = make_inputs()
    large = ours.create_block_mask(is_kept, 2, 2, 400, 400, "cpu", BLOCK_SIZE=64)
    mask = large._adjust(SEQ_Q, SEQ_K)
    assert_like_plain(ours.flex_attention, inputs, mask)
    last = mask[-1]
    with pytest.raises(ValueError, match="set its mask_mod"):
        ours.flex_attention(q[1:], k[1:], v[1:], block_mask=last)
    last.mask_mod = lambda b, h, i, j: is_kept(b + 1, h, i, j)
    out = ours.flex_attention(q[1:], k[1:], v[1:], block_mask=last)
    torch.testing.assert_close(out, plain(q, k, v, 0 * table, is_kept)[0][1:])
    with pytest.raises(IndexError, match="not the BLOCK_SIZE that was asked for"):
        mask[:, :, 1]
    with pytest.raises(ValueError, match="cannot grow"):
        mask._adjust(SEQ_Q + 1, SEQ_K)


def listed_mask():
    """Blocks of 128 by 64. Past its count a list holds garbage."""
    partial, full = torch.tensor([[1, 9], [4, 0]]).int(), torch.tensor([[3, -7], [2, 99]]).int()
    counts = torch.tensor([1, 2]).int(), torch.tensor([1, 1]).int()
    lists = [x[None, None] for x in (counts[0], partial, counts[1], full)]
    return theirs.BlockMask.from_kv_blocks(
        *lists, (128, 64), lambda b, h, i, j: j % 2 == 0, (SEQ_Q, SEQ_K), compute_q_blocks=False
    )


def kept_by_lists(first_full):
    def kept(b, h, i, j):
        block = j // 64
        is_partial = torch.where(i < 128, block == 1, (block == 4) | (block == 0))
        return (block == torch.where(i < 128, first_full, 2)) | (is_partial & (j % 2 == 0))

    return kept


def test_the_lists_decide_and_are_converted_only_when_they_change(monkeypatch):
    lists = ours._flex_lists
    conversions, convert = [], lists._tables_of
    monkeypatch.setattr(lists, "_tables_of", lambda x: conversions.append(x) or convert(x))
    mask, inputs = listed_mask(), make_inputs()
    with torch.inference_mode():
        ours.flex_attention(*inputs[:3], block_mask=mask)
    assert_like_plain(ours.flex_attention, inputs, mask, kept_by_lists(3))
    assert len(conversions) == 1
    mask.full_kv_indices[0, 0, 0, 0] = 0
    assert_like_plain(ours.flex_attention, inputs, mask, kept_by_lists(0))


def test_compiled():
    torch.compiler.reset()
    attend, create = (
        torch.compile(function, fullgraph=True, backend="aot_eager")
        for function in (ours.flex_attention, ours.create_block_mask)
    )
    assert_like_plain(attend, make_inputs(), create(is_kept, 2, 2, SEQ_Q, SEQ_K, "cpu"))
    assert_like_plain(attend, make_inputs(), listed_mask(), kept_by_lists(3))


def test_scale_and_return_lse():
    q, k, v, _ = make_inputs()
    out, lse = ours.flex_attention(q, k, v, None, None, 0.1, False, True, {"BLOCK_M": 64})
    torch.testing.assert_close(lse, (0.1 * q @ k.mT).logsumexp(-1))
    torch.testing.assert_close(out, (0.1 * q @ k.mT).softmax(-1) @ v)


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_max_scores(is_compiled, lse):
    q, k, v, table = make_inputs()
    attend = ours.flex_attention
    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    request = theirs.AuxRequest(lse=lse, max_scores=True)
    _, aux = attend(q, k, v, biased_by(table), return_aux=request)
    grid = torch.meshgrid(*map(torch.arange, (2, 2, SEQ_Q, SEQ_K)), indexing="ij")
    scores = biased_by(table)(q.double() @ k.double().mT / 4, *grid)
    torch.testing.assert_close(aux.max_scores, scores.amax(-1).float())
    assert not aux.max_scores.requires_grad
    assert (aux.lse is not None) == lse


def test_refusals():
    q, k, v, _ = make_inputs()
    with pytest.raises(ValueError, match="takes the place of return_lse"):
        ours.flex_attention(q, k, v, return_lse=True, return_aux=theirs.AuxRequest())
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours.flex_attention(q, k[:, :1], v[:, :1])
    with pytest.raises(ValueError, match=r"query has shape \(2, 150, 16\)"):
        ours.flex_attention(q[0], k, v)
    with pytest.raises(ValueError, match="make one for these lengths"):
        ours.flex_attention(q[:, :, :100], k, v, block_mask=listed_mask())
