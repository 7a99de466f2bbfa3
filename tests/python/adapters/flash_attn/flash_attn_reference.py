"""What flash-attn's functions compute, as plain attention in float64."""

import math

import pytest

torch = pytest.importorskip("torch")


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def plain(
    q,
    k,
    v,
    sample,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
):
    """The output and the log-sum-exp of one sequence."""
    (seq_q, heads, dim), (seq_k, kv_heads, _) = q.shape, k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or dim**-0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(seq_k) - torch.arange(seq_k - seq_q, seq_k)[:, None]
    if alibi_slopes is not None:
        slopes = exact(alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[sample])
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    weights = scores.exp() * ((ahead >= -left) & (ahead <= (0 if causal else right)))
    total = weights.sum(dim=-1, keepdim=True)
    out = torch.einsum("hij,jhd->ihd", weights / total.masked_fill(total == 0, 1), v)
    return out, total.squeeze(-1).log()


def plain_dense(q, k, v, **options):
    results = [plain(*x, sample, **options) for sample, x in enumerate(zip(q, k, v, strict=True))]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def plain_packed(q, k, v, lengths_q, lengths_k, **options):
    parts = zip(q.split(lengths_q), k.split(lengths_k), v.split(lengths_k), strict=True)
    outs, lses = zip(*(plain(*x, sample, **options) for sample, x in enumerate(parts)), strict=True)
    return torch.cat(outs), torch.cat(lses, dim=1)


def plain_rotary(x, positions, cos, sin, interleaved):
    pairs = torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = torch.complex(exact(cos), exact(sin))[positions, None]
    turned, x = torch.complex(x[..., real], x[..., imaginary]) * turn, x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def plain_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    rotary_interleaved=True,
    num_splits=0,
    **options,
):
    """The output, the log-sum-exp and both caches afterwards."""
    q, k_cache, v_cache = exact(q), exact(k_cache), exact(v_cache)
    size, results = k_cache.shape[1], []
    for sample, queries in enumerate(q):
        if block_table is not None:
            blocks = block_table[sample].tolist()
        else:
            blocks = [sample if cache_batch_idx is None else int(cache_batch_idx[sample])]
        rows = torch.tensor([block * size + row for block in blocks for row in range(size)])
        end = len(rows) if cache_seqlens is None else cache_seqlens
        end = end if isinstance(end, int) else int(end[sample])
        if k is not None:
            new_keys, positions = exact(k[sample]), end + torch.arange(k.shape[1])
            if rotary_cos is not None:
                rotary = rotary_cos, rotary_sin, rotary_interleaved
                advances = options.get("causal") or max(options.get("window_size", [-1])) >= 0
                steps = torch.arange(len(queries)) * bool(advances)
                queries = plain_rotary(queries, end + steps, *rotary)
                new_keys = plain_rotary(new_keys, positions, *rotary)
            places = rows[positions] // size, rows[positions] % size
            k_cache[places], v_cache[places] = new_keys, exact(v[sample])
            end += len(positions)
        keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
        seen = rows[0 if cache_leftpad is None else int(cache_leftpad[sample]) : end]
        results.append(plain(queries, keys[seen], values[seen], sample, **options))
    return (*map(torch.stack, zip(*results, strict=True)), k_cache, v_cache)
