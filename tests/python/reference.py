"""The rules by which results are judged against the package's float64 reference."""

import copy
import functools
from itertools import pairwise

import ml_dtypes
import numpy as np
from mods import index_grid

from tileattn._bench.reference import Reference
from tileattn._bench.reference import dropout_keeps as dropout_keeps

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
E4M3 = ml_dtypes.float8_e4m3fn
INPUT_DTYPES = DTYPES | {"e4m3": E4M3}
# Where P is rounded to e4m3 and the scores are summed on FP8 tensor cores.
FP8_NORM_LIMIT = 0.03
FP8_LSE_LIMIT = 0.01
# ‖error‖ / ‖reference‖ on unit-normal inputs.
NORM_LIMITS = {np.float16: 2e-3, ml_dtypes.bfloat16: 1e-2, np.float32: 1e-5}
ABSOLUTE_FLOOR = 1e-6
# A gradient that is truly 0 is a difference of two fp32 sums, itself summed over the rows.
GRADIENT_FLOOR = 1e-4
FP32_STEPS = 4
SLOPE_STEP = 1e-6


def to_e4m3(values):
    """Saturates, where a plain cast would give NaN."""
    return np.float32(values).clip(-448, 448).astype(E4M3)


def result_dtype(q):
    """Of a call without `out`."""
    return DTYPES["bf16"] if q.dtype == E4M3 else q.dtype.type


def attention(q, k, v, **options):
    """(out, lse), with the options of `tileattn.attention` or, if packed, `attention_varlen`."""
    if q.ndim == 4:
        return _Dense(q, k, v, **options).results()
    out, lse = np.empty((*q.shape[:-1], v.shape[-1])), np.empty(q.shape[1::-1])
    for rows, _, part in _sequences(q, k, v, **options):
        (out[rows],), (lse[:, rows],) = part.results()
    return out, lse


def max_scores(q, k, v, **options):
    """Each row's largest score, with the same options."""
    if q.ndim == 4:
        return _Dense(q, k, v, **options).max_scores
    maxima = np.empty(q.shape[1::-1])
    for rows, _, part in _sequences(q, k, v, **options):
        (maxima[:, rows],) = part.max_scores
    return maxima


def plain_in(dtype):
    """Options to compute as a framework does in `dtype`: sums in fp32, and each result rounded."""
    return {"precision": np.float32, "round_scores": dtype, "round_results": dtype}


def rounding_step(size, dtype, q, k, v, **options):
    """Of a result of that size. In float32 the scores' own rounding shows beside it."""
    step = float(ml_dtypes.finfo(dtype).eps) * size
    if dtype != np.float32:
        return step
    parts = (
        [_Dense(q, k, v, **options)]
        if q.ndim == 4
        else [x for *_, x in _sequences(q, k, v, **options)]
    )
    return step * FP32_STEPS * (1 + max(part.largest_score() for part in parts))


def judge(q, k, v, out, lse=None, *, extreme=False, gaussian=True, fp8_mma=False, **options):
    """Asserts that `out` and `lse` are right.
    `gaussian` inputs are held to a limit in norm too. With `extreme` ones, plain attention is so
    far off that a stricter yardstick takes its place.
    Results of an `fp8_mma` have limits of their own.
    """
    dtype = np.float16 if (q.dtype, out.dtype) == (E4M3, np.float16) else result_dtype(q)
    expected, expected_lse = attention(q, k, v, **options)
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    out = out.astype(np.float64)
    np.testing.assert_array_equal(np.isnan(out), np.isnan(expected), "NaN in the wrong places")
    assert not out[~expected.any(axis=-1)].any(), "a row that sees no key is not 0"

    if lse is not None:
        assert (lse.dtype, lse.shape) == (np.float32, expected_lse.shape)
        limit = FP8_LSE_LIMIT if fp8_mma else 1e-4
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=limit, err_msg="LSE")

    error_norm, norm = (np.linalg.norm(np.nan_to_num(x)) for x in (out - expected, expected))
    if fp8_mma:
        assert error_norm <= FP8_NORM_LIMIT * norm, f"relative error {error_norm / norm:.3g}"
        return
    if extreme:
        baseline, _ = attention(q, k, v, **options, round_results=dtype)
        limit = 3 * _largest(baseline - expected) + ABSOLUTE_FLOOR
    else:
        baseline, _ = attention(q, k, v, **options, **plain_in(dtype))
        step = rounding_step(_largest(expected), dtype, q, k, v, **options)
        limit = 2 * _largest(baseline - expected) + step
        is_close = error_norm <= NORM_LIMITS[dtype] * norm
        assert is_close or not gaussian, f"relative error {error_norm / norm:.3g}"
    error = _largest(out - expected)
    assert error <= limit, f"largest error {error:.3g}, above {limit:.3g}"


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
    uncancelled = gradients(q, k, v, d_out, d_lse, **options, subtracts_delta=False)
    unit_step = rounding_step(1, dtype, q, k, v, **options)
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


class _Dense(Reference):
    """The reference, with what the error bounds need.

    It computes in `precision`. S and dP are rounded to `round_scores`, and P, O and dS to
    `round_results`, if those are given. Without `subtracts_delta`, dS is P dP.
    """

    def __init__(
        self,
        *inputs,
        precision=np.float64,
        round_scores=None,
        round_results=None,
        subtracts_delta=True,
        deterministic=None,
        batch_invariant=False,
        q_scale=None,
        k_scale=None,
        v_scale=None,
        score_mod=None,
        mask_mod=None,
        **options,
    ):
        scaled = zip(inputs, (q_scale, k_scale, v_scale), strict=True)
        inputs = [_dequantised(array, scale) for array, scale in scaled]
        self.precision, self.subtracts_delta = precision, subtracts_delta
        self.round_scores, self.round_results = round_scores, round_results
        self.sources = {"d_bias": options.get("bias"), "d_sinks": options.get("sinks")}
        self.score_mod, self.slope = score_mod, 1
        self.grid = (
            index_grid(*inputs[:2], options.get("q_offset"), options.get("first_sequence", 0))
            if score_mod or mask_mod
            else None
        )
        if mask_mod is not None:
            options["mask"] = mask_mod(*self.grid) & options.get("mask", True)
        super().__init__(*inputs, **options)

    def results(self):
        return self.out, self.lse

    @np.errstate(all="ignore")
    def largest_score(self):
        scores = self.scale * (self.q @ self.k.swapaxes(2, 3))
        return _largest(np.where(self.visible, scores, 0))

    def gradients_and_squares(self, d_out, d_lse):
        """The gradients and, for d_bias and d_sinks, the sums of their terms' squares."""
        values, squares = self.gradients(d_out, d_lse), {}
        for name, source in self.sources.items():
            terms = values.pop(name)
            if source is not None:
                values[name] = _summed_to(source.shape, terms)
                squares[name] = _summed_to(source.shape, terms**2)
        return values, squares

    def term_squares(self, d_out, smallest):
        """For d_q, d_k and d_v, with dS and dP multiplied out. No number is below `smallest`."""
        d_o, v = self.heads_first(d_out), self.v.swapaxes(2, 3)
        d_p = np.maximum((d_o @ v) ** 2, d_o**2 @ v**2)
        delta = (d_o * self.o).sum(axis=-1, keepdims=True)
        d_s = self.kept_p**2 * d_p + (self.p * delta) ** 2
        least = float(smallest) ** 2
        floor = np.where(self.p > 0, least, 0)
        squared = copy.copy(self)
        squared.scale, squared.q, squared.k = self.scale**2, self.q**2, self.k**2
        squares = squared.input_gradients(d_s.clip(floor), (self.kept_p**2).clip(floor), d_o**2)
        return {name: square.clip(least) for name, square in squares.items()}

    def _softmax_backward(self, d_p, d_o, d_lse):
        if self.round_scores is None:
            d_s, delta = super()._softmax_backward(d_p, d_o, d_lse)
            return (d_s if self.subtracts_delta else self.p * d_p) * self.slope, delta
        # A framework's softmax has only its own rounded result to work from.
        p, d_p = self._stored(self.p), self._rounded(d_p, self.round_scores)
        delta = (p * d_p).sum(axis=-1, keepdims=True) - d_lse
        return p * (d_p - delta) * self.slope, delta

    def _stored_scores(self, scores):
        if self.score_mod is not None:
            steps = np.float64([-SLOPE_STEP, 0, SLOPE_STEP])
            below, middle, above = (self.score_mod(scores + step, *self.grid) for step in steps)
            self.slope = ((above - below) / (2 * SLOPE_STEP)).astype(self.precision)
            scores = middle.astype(self.precision)
        if self.round_scores is not None:
            lowest = self.precision(ml_dtypes.finfo(self.round_scores).min)
            scores = np.where(np.isfinite(scores), np.maximum(scores, lowest), scores)
        return self._rounded(scores, self.round_scores)

    def _stored(self, values):
        return self._rounded(values, self.round_results)

    def _rounded(self, values, dtype):
        return values if dtype is None else values.astype(dtype).astype(self.precision)


def _dequantised(array, scale):
    """A query head takes the scale of its KV head."""
    if scale is None:
        return array
    scales = np.atleast_2d(np.float32(scale))
    by_head = scales.repeat(array.shape[2] // scales.shape[1], axis=1)
    return array.astype(np.float64) * by_head[:, None, :, None]


def _gradients(q, k, v, d_out, d_lse, **options):
    if q.ndim == 4:
        return _Dense(q, k, v, **options).gradients_and_squares(d_out, d_lse)
    values = {"d_q": np.zeros(q.shape), "d_k": np.zeros(k.shape), "d_v": np.zeros(v.shape)}
    squares = {}
    for rows, keys, part in _sequences(q, k, v, **options):
        own_d_lse = None if d_lse is None else d_lse[:, rows][None]
        own, own_squares = part.gradients_and_squares(d_out[rows][None], own_d_lse)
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


def _sequences(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=None, max_seqlen_k=None, **options
):
    """(rows, keys, pass) of each packed sequence, then of the other rows. The hints have no say."""

    def part(rows, keys, **own):
        if options.get("key_indices") is not None:
            indices = options["key_indices"][rows][None]
            own["key_indices"] = indices if keys != slice(0) else indices[..., :0]
        return rows, keys, _Dense(q[rows][None], k[None, keys], v[None, keys], **options | own)

    scales = ["q_scale", "k_scale", "v_scale"]
    batched = {"alibi_slopes": 2, "q_offset": 1} | dict.fromkeys(scales, 2)
    is_left_over = np.ones(len(q), bool)
    cu_seqlens_q, cu_seqlens_k = without_tail(cu_seqlens_q, cu_seqlens_k)
    spans = zip(_spans(cu_seqlens_q, len(q)), _spans(cu_seqlens_k, len(k)), strict=True)
    for sequence, (rows, keys) in enumerate(spans):
        own = {
            name: options[name][sequence]
            for name, axes_with_batch in batched.items()
            if np.ndim(options.get(name)) == axes_with_batch
        }
        is_left_over[rows] = False
        yield part(rows, keys, first_sequence=sequence, **own)
    yield part(is_left_over, slice(0), **dict.fromkeys(batched))


def without_tail(*all_offsets):
    """The sequences from where any of the offsets first fall are empty."""
    falls = np.any([offsets[1:] < offsets[:-1] for offsets in all_offsets], axis=0)
    used = np.argmax([*falls, True])
    return [offsets[np.minimum(np.arange(len(offsets)), used)] for offsets in all_offsets]


def _spans(offsets, size):
    return [slice(*ends) for ends in pairwise(offsets.clip(0, size))]


def _largest(values):
    return float(np.abs(values[~np.isnan(values)]).max(initial=0))
