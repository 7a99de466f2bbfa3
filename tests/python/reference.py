"""Attention in float64, and the rule by which a result is judged."""

from itertools import pairwise

import ml_dtypes
import numpy as np

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
# ‖error‖ / ‖reference‖ on unit-normal inputs.
NORM_LIMITS = {np.float16: 2e-3, ml_dtypes.bfloat16: 1e-2, np.float32: 1e-5}
ABSOLUTE_FLOOR = 1e-6
LARGEST_OFFSET = 2**30


def attention(q, k, v, **options):
    """(out, lse), with the options of `tileattn.attention` or, if packed, `attention_varlen`."""
    return (_packed if q.ndim == 3 else _dense)(q, k, v, **options)


def judge(q, k, v, out, lse=None, *, extreme=False, **options):
    """Asserts that `out` and `lse` are right. `extreme` is for inputs far from unit-normal."""
    dtype = q.dtype.type
    expected, expected_lse = attention(q, k, v, **options)
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    out = out.astype(np.float64)
    np.testing.assert_array_equal(np.isnan(out), np.isnan(expected), "NaN in the wrong places")
    assert not out[~expected.any(axis=-1)].any(), "a blind row is not 0"

    if extreme:
        baseline, _ = attention(q, k, v, **options, round_results=dtype)
        limit = 3 * _largest(baseline - expected) + ABSOLUTE_FLOOR
    else:
        # As a framework computes it in the input dtype: products summed in fp32, results rounded.
        plain = {"precision": np.float32, "round_scores": dtype, "round_results": dtype}
        baseline, _ = attention(q, k, v, **options, **plain)
        rounding_step = float(ml_dtypes.finfo(dtype).eps) * _largest(expected)
        limit = 2 * _largest(baseline - expected) + rounding_step
        error_norm, norm = (np.linalg.norm(np.nan_to_num(x)) for x in (out - expected, expected))
        assert error_norm <= NORM_LIMITS[dtype] * norm, f"relative error {error_norm / norm:.3g}"
    error = _largest(out - expected)
    assert error <= limit, f"largest error {error:.3g}, above {limit:.3g}"

    if lse is not None:
        assert (lse.dtype, lse.shape) == (np.float32, expected_lse.shape)
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-4, err_msg="LSE")


def _dense(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    bias=None,
    mask=None,
    q_offset=None,
    key_range=None,
    causal=False,
    window=None,
    precision=np.float64,
    round_scores=None,
    round_results=None,
):
    """Computes in `precision`. S, and P and O, are rounded to the last two dtypes, if given."""

    def rounded(values, dtype):
        return values if dtype is None else values.astype(dtype).astype(precision)

    seq_q, seq_k = q.shape[1], k.shape[1]
    q, k, v = _heads_first(q, k, v, precision)
    keys = np.arange(seq_k)
    offsets = np.reshape(seq_k - seq_q if q_offset is None else q_offset, (-1, 1, 1, 1))
    ahead = keys - (np.arange(seq_q)[:, None] + offsets.clip(-LARGEST_OFFSET, LARGEST_OFFSET))

    keep = _in_window(ahead, causal, window)
    if mask is not None:
        keep = keep & mask
    if key_range is not None:
        in_range = ((key_range[:, :1] <= keys) & (keys < key_range[:, 1:]))[:, None, None]
        keep = keep & in_range
        v = np.where(in_range.swapaxes(-1, -2), v, 0)

    with np.errstate(all="ignore"):
        scores = precision(q.shape[-1] ** -0.5 if scale is None else scale) * (
            q @ k.swapaxes(-1, -2)
        )
        if softcap is not None:
            scores = precision(softcap) * np.tanh(scores / precision(softcap))
        if alibi_slopes is not None:
            scores -= alibi_slopes.astype(precision)[..., None, None] * np.abs(ahead)
        if bias is not None:
            scores += bias.astype(precision)
        scores = np.where(keep, rounded(scores, round_scores), -np.inf)

        sink = -np.inf if sinks is None else sinks.astype(precision)[:, None, None]
        best = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        peak = np.maximum(best, sink)
        shift = np.where(peak == -np.inf, 0, peak)
        weights = np.exp(scores - shift)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sink - shift)
        out = rounded(rounded(weights / total, round_results) @ v, round_results)
        out = np.where(best == -np.inf, 0, out)
        return out.transpose(0, 2, 1, 3), (peak + np.log(total))[..., 0]


def _in_window(ahead, causal, window):
    """`ahead` says how far each key lies after each query's position."""
    left, right = (np.inf if side is None else side for side in window or (None, None))
    return (-left <= ahead) & (ahead <= (0 if causal else right))


def _packed(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, **options
):
    """Each sequence on its own. The hints have no say."""

    def part(rows, keys, **own):
        out, lse = _dense(q[None, rows], k[None, keys], v[None, keys], **options | own)
        return out[0], lse[0]

    out, lse = part(slice(None), slice(0), alibi_slopes=None, q_offset=None)
    spans = zip(_spans(cu_seqlens_q, len(q)), _spans(cu_seqlens_k, len(k)), strict=True)
    for sequence, (rows, keys) in enumerate(spans):
        own = {
            name: options[name][sequence]
            for name, axes_with_batch in [("alibi_slopes", 2), ("q_offset", 1)]
            if np.ndim(options.get(name)) == axes_with_batch
        }
        out[rows], lse[:, rows] = part(rows, keys, **own)
    return out, lse


def _spans(offsets, size):
    return [slice(*ends) for ends in pairwise(offsets.clip(0, size))]


def _heads_first(q, k, v, dtype):
    """As (batch, heads, seq, dim), with a key and value head for each query head."""
    group = q.shape[2] // max(k.shape[2], 1)
    q, k, v = (array.astype(dtype).transpose(0, 2, 1, 3) for array in (q, k, v))
    return q, k.repeat(group, axis=1), v.repeat(group, axis=1)


def _largest(values):
    return float(np.abs(values[~np.isnan(values)]).max(initial=0))
