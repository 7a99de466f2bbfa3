"""Meta tensors give the shapes and dtypes that real ones give."""

import pytest

import tileattn

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


def learned(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)


def with_gradients(results, *inputs):
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(sum(x.sum() for x in results), inputs)


def dense():
    q, k, v = learned(2, 5, 4, 16), learned(2, 7, 2, 16), learned(2, 7, 2, 8)
    bias, sinks, table = learned(4, 1, 7), learned(4), learned(7)
    results = tileattn.attention(
        q, k, v, bias=bias, sinks=sinks, dropout=0.1, return_lse=True, return_max_scores=True,
        score_mod=lambda score, b, h, p, j: score + table[j],
    )  # fmt: skip
    return with_gradients(results, q, k, v, bias, sinks, table)


def packed():
    x, offsets = learned(9, 2, 8), torch.tensor([0, 4, 9])
    return with_gradients(tileattn.attention_varlen(x, x, x, offsets, offsets, return_lse=True), x)


def paged():
    x, cache, lengths = torch.ones(2, 1, 2, 8), torch.ones(2, 6, 2, 8), torch.tensor([3, 4])
    tileattn.append_kv(cache, cache.clone(), x, x, seqlens_k=lengths)
    return [tileattn.attention_paged(x, cache, cache, seqlens_k=lengths, out=torch.empty_like(x))]


def merged():
    outs, lses = learned(3, 1, 5, 2, 8), torch.zeros(3, 1, 2, 5, requires_grad=True)
    return with_gradients(tileattn.merge(outs, lses), outs, lses)


def by_blocks():
    x, documents = learned(1, 200, 2, 8), torch.arange(200) // 90
    mask = tileattn.block_mask(
        lambda b, h, p, j: documents[p] == documents[j], None, None, 200, 200, like=x
    )
    return mask.keep, mask.full, *with_gradients(tileattn.attention(x, x, x, block_mask=mask), x)


def sdpa():
    q, k, mask = learned(2, 4, 5, 8), learned(2, 2, 7, 8), learned(5, 7)
    out = tileattn.torch.scaled_dot_product_attention(q, k, k, mask, 0.1, enable_gqa=True)
    return with_gradients(out, q, k, mask)


def routed():
    x = learned(2, 4, 5, 8)
    with tileattn.torch.route_sdpa():
        return with_gradients(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)


def flex():
    x = learned(2, 4, 5, 8)
    mask = tileattn.torch.create_block_mask(lambda b, h, i, j: j <= i, None, None, 5, 5, x.device)
    return with_gradients(tileattn.torch.flex_attention(x, x, x, block_mask=mask), x)


def flash_attn():
    x, cache = learned(2, 5, 4, 8), torch.ones(2, 9, 4, 8, dtype=torch.bfloat16)
    new, rows, offsets = x.detach(), x.flatten(0, 1), torch.tensor([0, 4, 10], dtype=torch.int32)
    results = (
        tileattn.flash_attn.flash_attn_func(x, x, x, causal=True),
        tileattn.flash_attn.flash_attn_varlen_func(rows, rows, rows, offsets, offsets, 6, 6),
        tileattn.flash_attn.flash_attn_with_kvcache(
            new, cache, cache.clone(), new, new, cache_seqlens=2
        ),
    )
    return with_gradients(results, x)


def per_sample():
    gradient = torch.func.grad(lambda x: tileattn.attention(x, x, x).sum())
    return [torch.vmap(gradient)(torch.ones(3, 1, 5, 2, 8))]


@pytest.mark.parametrize(
    "program", [dense, packed, paged, merged, by_blocks, sdpa, routed, flex, flash_attn, per_sample]
)
def test_results_are_like_real_ones(program):
    with torch.device("meta"):
        results = program()
    assert all(x.is_meta for x in results)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in program()]


def test_real_and_meta_tensors_do_not_mix():
    real, lse, lengths = torch.ones(1, 5, 2, 8), torch.ones(1, 2, 5), torch.tensor([5])
    meta = real.to("meta")
    with pytest.raises(ValueError, match="k is on cpu, but q is on meta"):
        tileattn.attention(meta, real, meta)
    with pytest.raises(ValueError, match="out is on cpu, but it must be on meta"):
        tileattn.attention(meta, meta, meta, out=real)
    with pytest.raises(ValueError, match=r"lses\[0\] is on cpu, but outs\[0\] is on meta"):
        tileattn.merge([meta], [lse])
    # The operator would otherwise return memory that nothing has written.
    with FlopCounterMode(display=False):
        with pytest.raises(ValueError, match="v is on meta, but q is on cpu"):
            tileattn.attention(real, real, meta)
        with pytest.raises(ValueError, match="k is on meta, but k_cache is on cpu"):
            tileattn.append_kv(real, real.clone(), meta, meta, seqlens_k=lengths)
