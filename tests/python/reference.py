"""Attention and its gradients in float64, and the rules by which results are judged."""

import functools
from itertools import pairwise

import ml_dtypes
import numpy as np

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
# ‖error‖ / ‖reference‖ on unit-normal inputs.
NORM_LIMITS = {np.float16: 2e-3, ml_dtypes.bfloat16: 1e-2, np.float32: 1e-5}
ABSOLUTE_FLOOR = 1e-6
# A gradient that is truly 0 is a difference of two fp32 sums, itself summed over the rows.
GRADIENT_FLOOR = 1e-4
FP32_STEPS = 4
LARGEST_OFFSET = 2**30


def attention(q, k, v, **options):
    """(out, lse), with the options of `tileattn.attention` or, if packed, `attention_varlen`."""
    if q.ndim == 4:
        return _Dense(q, k, v, **options).results()
    out, lse = np.empty((*q.shape[:-1], v.shape[-1])), np.empty(q.shape[1::-1])
    for rows, _, part in _sequences(q, k, v, **options):
        (out[rows],), (lse[:, rows],) = part.results()
    return out, lse


def plain_in(dtype):
    """Options to compute as a framework does in `dtype`: sums in fp32, and each result rounded."""
    return {"precision": np.float32, "round_scores": dtype, "round_results": dtype}


def rounding_step(size, q, k, v, **options):
    """Of a result of that size. In float32 the scores' own rounding shows beside it."""
    step = float(ml_dtypes.finfo(q.dtype).eps) * size
    if q.dtype != np.float32:
        return step
    parts = (
        [_Dense(q, k, v, **options)]
        if q.ndim == 4
        else [x for *_, x in _sequences(q, k, v, **options)]
    )
    return step * FP32_STEPS * (1 + max(part.largest_score for part in parts))


def judge(q, k, v, out, lse=None, *, extreme=False, gaussian=True, **options):
    """Asserts that `out` and `lse` are right.
    `gaussian` inputs are held to a limit in norm too. With `extreme` ones, plain attention is so
    far off that a stricter yardstick takes its place.
    """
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
        baseline, _ = attention(q, k, v, **options, **plain_in(dtype))
        step = rounding_step(_largest(expected), q, k, v, **options)
        limit = 2 * _largest(baseline - expected) + step
        error_norm, norm = (np.linalg.norm(np.nan_to_num(x)) for x in (out - expected, expected))
        is_close = error_norm <= NORM_LIMITS[dtype] * norm
        assert is_close or not gaussian, f"relative error {error_norm / norm:.3g}"
    error = _largest(out - expected)
    assert error <= limit, f"largest error {error:.3g}, above {limit:.3g}"

    if lse is not None:
        assert (lse.dtype, lse.shape) == (np.float32, expected_lse.shape)
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-4, err_msg="LSE")


def gradients(q, k, v, d_out, d_lse=None, **options):
    """d_q, d_k and d_v by name, and d_bias and d_sinks if there are such."""
    return _gradients(q, k, v, d_out, d_lse, **options)[0]


def judge_gradients(
    q, k, v, d_out, actual, *, d_lse=None, extreme=False, gaussian=True, lucky=False, **options
):
    """Asserts that the gradients in the dict `actual` are right, and that none is missing.

    Only where plain attention may be `lucky` do the terms of d_q, d_k and d_v count, as the
    manual's rule allows. Other problems are held to a tighter limit.
    """
    dtype = q.dtype.type

    @functools.cache
    def baseline(is_plain):
        rounding = plain_in(dtype) if is_plain else {"round_results": dtype}
        return gradients(q, k, v, d_out, d_lse, **options, **rounding)

    all_expected, term_squares = _gradients(q, k, v, d_out, d_lse, **options)
    if lucky:
        term_squares |= _Dense(q, k, v, **options).term_squares(d_out, ml_dtypes.finfo(dtype).tiny)
    uncancelled = gradients(q, k, v, d_out, d_lse, **options, subtracts_mean=False)
    unit_step = rounding_step(1, q, k, v, **options)
    assert actual.keys() == all_expected.keys()
    for name, expected in all_expected.items():
        source = {"q": q, "k": k, "v": v, **options}[name.removeprefix("d_")]
        wanted_dtype = dtype if source.dtype == dtype else np.float32
        assert (actual[name].dtype, actual[name].shape) == (wanted_dtype, source.shape), name
        error = actual[name].astype(np.float64) - expected
        assert np.isfinite(error).all(), f"{name} is not finite"

        # A sum that happens to cancel still carries the rounding of its terms.
        size = np.maximum(np.abs(expected), np.sqrt(term_squares.get(name, 0)))
        if extreme or _largest(size) < 1e-10:
            rounded = baseline(False)[name].astype(wanted_dtype).astype(np.float64)
            limit = 3 * _largest(rounded - expected) + GRADIENT_FLOOR
        else:
            least = _largest(uncancelled[name]) / (1 if dtype == np.float32 else 64)
            rounded = baseline(True)[name].astype(wanted_dtype).astype(np.float64)
            limit = 3 * _largest(rounded - expected) + unit_step * max(_largest(size), least)
            relative = np.linalg.norm(error) / np.linalg.norm(size)
            is_close = relative <= 2 * NORM_LIMITS[dtype]
            assert is_close or not gaussian, f"{name}: relative error {relative:.3g}"
        largest = _largest(error)
        assert largest <= limit, f"{name}: largest error {largest:.3g}, above {limit:.3g}"


def dropout_keeps(seed, dropout, shape, first_sample=0, first_query=0):
    """Which of the (batch, heads, seq_q, seq_k) weights are kept. It mirrors dropout.hpp."""

    def scrambled(bits):
        bits = bits + u64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> u64(30)) * u64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> u64(27)) * u64(0x94D049BB133111EB)
        return bits ^ bits >> u64(31)

    def halves(bits):
        return (bits >> u64(32)).astype(np.uint32), bits.astype(np.uint32)

    u64 = np.uint64
    sample, head, query, key = np.ix_(*(np.arange(size, dtype=np.uint32) for size in shape))
    place = (sample.astype(u64) + u64(first_sample)) << u64(32) | head
    second, first = halves(scrambled(scrambled(seed.reshape(1).astype(u64)) + place))
    left, right = query + np.uint32(first_query) + first, key
    for step in range(6):
        high, low = halves(left.astype(u64) * u64(0xD256D193))
        left, right = high ^ right ^ (second + np.uint32(step * 0x9E3779B9 % 2**32)), low
    return (left >= min(int(dropout * 2**32), 2**32 - 1)) & (dropout < 1)


class _Dense:
    """A forward pass with the heads first, and its backward.

    It computes in `precision`. S and dP are rounded to `round_scores`, and P, O and dS to
    `round_results`, if those are given. Without `subtracts_mean`, dS is P dP.
    """

    def __init__(
        self,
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
        dropout=0,
        seed=None,
        first_sample=0,
        q_offset=None,
        key_range=None,
        causal=False,
        window=None,
        deterministic=None,
        precision=np.float64,
        round_scores=None,
        round_results=None,
        subtracts_mean=True,
    ):
        self.subtracts_mean = subtracts_mean
        self.precision, self.round_scores, self.round_results = (
            precision,
            round_scores,
            round_results,
        )
        self.bias, self.sinks, self.kv_heads = bias, sinks, k.shape[2]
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
            k, v = (np.where(in_range.swapaxes(-1, -2), array, 0) for array in (k, v))
        self.q, self.k, self.v = q, k, v

        with np.errstate(all="ignore"):
            self.scale = precision(q.shape[-1] ** -0.5 if scale is None else scale)
            scores = self.scale * (q @ k.swapaxes(-1, -2))
            self.largest_score = _largest(np.where(keep, scores, 0))
            self.cap_slope = 1
            if softcap is not None:
                squashed = np.tanh(scores / precision(softcap))
                scores, self.cap_slope = precision(softcap) * squashed, 1 - squashed**2
            if alibi_slopes is not None:
                scores -= alibi_slopes.astype(precision)[..., None, None] * np.abs(ahead)
            if bias is not None:
                scores += bias.astype(precision)
                # A finite stand-in for -inf swallows the score, as it does in float32.
                scores = np.where(
                    np.abs(bias.astype(float)) >= 1e8, scores.astype(np.float32), scores
                )
            if round_scores is not None:
                lowest = precision(ml_dtypes.finfo(round_scores).min)
                scores = np.where(np.isfinite(scores), np.maximum(scores, lowest), scores)
            scores = np.where(keep, self._rounded(scores, round_scores), -np.inf)

            sink = -np.inf if sinks is None else sinks.astype(precision)[:, None, None]
            best = scores.max(axis=-1, keepdims=True, initial=-np.inf)
            peak = np.maximum(best, sink)
            shift = np.where(peak == -np.inf, 0, peak)
            weights, sink_weight = np.exp(scores - shift), np.exp(sink - shift)
            total = weights.sum(axis=-1, keepdims=True) + sink_weight
            self.lse = (peak + np.log(total))[..., 0]
            total = np.where(total == 0, 1, total)
            self.weights, self.sink_weight = weights / total, sink_weight / total

            self.gains = 1
            if dropout:
                keeps = dropout_keeps(seed, dropout, scores.shape, first_sample)
                self.gains = keeps * precision(1 / (1 - dropout) if dropout < 1 else 0)
            self.kept = self._rounded(self.weights * self.gains, round_results)
            self.is_blind = best == -np.inf
            self.out = np.where(self.is_blind, 0, self._rounded(self.kept @ v, round_results))

    def results(self):
        return self.out.transpose(0, 2, 1, 3), self.lse

    def gradients(self, d_out, d_lse):
        """The gradients and, for d_bias and d_sinks, the sums of their terms' squares."""
        d_out = np.where(self.is_blind, 0, d_out.astype(self.precision).transpose(0, 2, 1, 3))
        d_weights = self._rounded(d_out @ self.v.swapaxes(-1, -2) * self.gains, self.round_scores)
        if self.round_scores is None:
            weights, mean = self.weights, (d_out * self.out).sum(axis=-1, keepdims=True)
        else:  # a framework's softmax has only its own rounded result to work from
            weights = self._rounded(self.weights, self.round_results)
            mean = (weights * d_weights).sum(axis=-1, keepdims=True)
        if d_lse is not None:
            mean = mean - d_lse[..., None]
        d_scores = weights * (d_weights - mean * self.subtracts_mean)
        d_products = self._rounded(d_scores * self.cap_slope, self.round_results)

        values = self._products(d_products, self.kept, d_out, power=1)
        squares = {}
        for name, source, terms in [
            ("d_bias", self.bias, self._rounded(d_scores, self.round_results)),
            ("d_sinks", self.sinks, (-self.sink_weight * mean)[..., 0].swapaxes(-1, -2)),
        ]:
            if source is not None:
                values[name] = _summed_to(source.shape, terms)
                squares[name] = _summed_to(source.shape, terms**2)
        return values, squares

    def term_squares(self, d_out, smallest):
        """For d_q, d_k and d_v, with dS and dP multiplied out. No number is below `smallest`."""
        d_out, v = d_out.astype(self.precision).transpose(0, 2, 1, 3), self.v.swapaxes(-1, -2)
        d_weights = np.maximum((d_out @ v) ** 2, d_out**2 @ v**2)
        mean = (d_out * self.out).sum(axis=-1, keepdims=True)
        d_scores = self.kept**2 * d_weights + (self.weights * mean) ** 2
        least = float(smallest) ** 2
        floor = np.where(self.weights > 0, least, 0)
        squares = self._products(d_scores.clip(floor), (self.kept**2).clip(floor), d_out, power=2)
        return {name: square.clip(least) for name, square in squares.items()}

    def _products(self, d_scores, kept, d_out, power):
        """The last three GEMMs, with their other operands raised to a `power`."""

        def of_kv_heads(per_head):
            batch, heads, *rest = per_head.shape
            group = heads // max(self.kv_heads, 1)
            return per_head.reshape(batch, self.kv_heads, group, *rest).sum(2)

        heads_first = {
            "d_q": self.scale**power * (d_scores @ self.k**power),
            "d_k": self.scale**power * of_kv_heads(d_scores.swapaxes(-1, -2) @ self.q**power),
            "d_v": of_kv_heads(kept.swapaxes(-1, -2) @ d_out**power),
        }
        return {name: array.transpose(0, 2, 1, 3) for name, array in heads_first.items()}

    def _rounded(self, values, dtype):
        return values if dtype is None else values.astype(dtype).astype(self.precision)


def _gradients(q, k, v, d_out, d_lse, **options):
    if q.ndim == 4:
        return _Dense(q, k, v, **options).gradients(d_out, d_lse)
    values = {"d_q": np.zeros(q.shape), "d_k": np.zeros(k.shape), "d_v": np.zeros(v.shape)}
    squares = {}
    for rows, keys, part in _sequences(q, k, v, **options):
        own_d_lse = None if d_lse is None else d_lse[:, rows][None]
        own, own_squares = part.gradients(d_out[rows][None], own_d_lse)
        for name, span in [("d_q", rows), ("d_k", keys), ("d_v", keys)]:
            values[name][span] = own[name][0]
        if "d_sinks" in own:
            values["d_sinks"] = values.get("d_sinks", 0) + own["d_sinks"]
            squares["d_sinks"] = squares.get("d_sinks", 0) + own_squares["d_sinks"]
    return values, squares


def _summed_to(shape, terms):
    """Undoes a broadcast."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return terms.sum(axis=axes).reshape(shape)


def _in_window(ahead, causal, window):
    """`ahead` says how far each key lies after each query's position."""
    left, right = (np.inf if side is None else side for side in window or (None, None))
    return (-left <= ahead) & (ahead <= (0 if causal else right))


def _sequences(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, **options
):
    """(rows, keys, pass) of each packed sequence, then of the other rows. The hints have no say."""

    def part(rows, keys, **own):
        return rows, keys, _Dense(q[rows][None], k[None, keys], v[None, keys], **options | own)

    is_left_over = np.ones(len(q), bool)
    cu_seqlens_q, cu_seqlens_k = without_tail(cu_seqlens_q, cu_seqlens_k)
    spans = zip(_spans(cu_seqlens_q, len(q)), _spans(cu_seqlens_k, len(k)), strict=True)
    for sequence, (rows, keys) in enumerate(spans):
        own = {
            name: options[name][sequence]
            for name, axes_with_batch in [("alibi_slopes", 2), ("q_offset", 1)]
            if np.ndim(options.get(name)) == axes_with_batch
        }
        is_left_over[rows] = False
        yield part(rows, keys, first_sample=sequence, **own)
    yield part(is_left_over, slice(0), alibi_slopes=None, q_offset=None)


def without_tail(*all_offsets):
    """The sequences from where any of the offsets first fall are empty."""
    falls = np.any([offsets[1:] < offsets[:-1] for offsets in all_offsets], axis=0)
    used = np.argmax([*falls, True])
    return [offsets[np.minimum(np.arange(len(offsets)), used)] for offsets in all_offsets]


def _spans(offsets, size):
    return [slice(*ends) for ends in pairwise(offsets.clip(0, size))]


def _heads_first(q, k, v, dtype):
    """As (batch, heads, seq, dim), with a key and value head for each query head."""
    group = q.shape[2] // max(k.shape[2], 1)
    q, k, v = (array.astype(dtype).transpose(0, 2, 1, 3) for array in (q, k, v))
    return q, k.repeat(group, axis=1), v.repeat(group, axis=1)


def _largest(values):
    return float(np.abs(values[~np.isnan(values)]).max(initial=0))
