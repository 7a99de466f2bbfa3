"""jax.nn.dot_product_attention's signature and semantics."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy

from tileattn._arguments import refusal
from tileattn.jax._attention import as_static, attention

if TYPE_CHECKING:
    from jax.typing import ArrayLike

_NAMES = {"q": "query", "k": "key", "v": "value", "window": "local_window_size"}

# jax.nn gives a hidden key this score. So a row that sees no key weighs all keys alike.
_HIDDEN_SCORE = -0.7 * float(numpy.finfo(numpy.float32).max)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """``jax.nn.dot_product_attention``, with the results of its ``"xla"`` implementation.

    The causal mask and the window are aligned top-left. A query past its sequence's length gives 0,
    and any other that sees no key gives the mean of all values. ``implementation`` has no effect,
    and ``scale`` must be static.
    """
    if implementation not in (None, "xla", "cudnn"):
        text = f" is {implementation!r}, but it must be 'xla', 'cudnn' or None"
        raise refusal(ValueError, "implementation", text)
    q, k, v = _with_batch(query), _with_batch(key), _with_batch(value)
    q_lengths = _lengths("query_seq_lengths", query_seq_lengths, len(q))
    k_lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, len(q))
    window = as_static("local_window_size", local_window_size)
    if isinstance(window, numbers.Integral):
        window = (window, window)
    try:
        out, lse = attention(
            q, k, v,
            causal=bool(as_static("is_causal", is_causal)),
            window=window,
            scale=scale,
            bias=None if bias is None else _as_floats(jnp.asarray(bias)),
            mask=None if mask is None else jnp.asarray(mask),
            q_offset=0,
            key_range=None if k_lengths is None else jnp.pad(k_lengths[:, None], [(0, 0), (1, 0)]),
            return_lse=True,
        )  # fmt: skip
    except (TypeError, ValueError) as error:
        if not hasattr(error, "parts"):
            raise
        raise refusal(type(error), *(_NAMES.get(part, part) for part in error.parts)) from None

    lse = jax.lax.stop_gradient(lse).swapaxes(1, 2)
    seq_q, seq_k = q.shape[1], k.shape[1]
    outruns_keys = window is not None and window[0] is not None and seq_q > seq_k + window[0]
    if seq_k and (mask is not None or k_lengths is not None or outruns_keys):
        sees_nothing = lse == -jnp.inf
        # In float32, because the gradient of a mean is a sum over all such rows.
        means = v.mean(axis=1, keepdims=True, dtype=jnp.float32).repeat(q.shape[2] // v.shape[2], 2)
        out = jnp.where(sees_nothing[..., None], means, out).astype(out.dtype)
        lse = jnp.where(sees_nothing, _HIDDEN_SCORE, lse)
    if q_lengths is not None:
        is_real = jnp.arange(seq_q)[None, :, None] < q_lengths[:, None, None]
        out, lse = jnp.where(is_real[..., None], out, 0), jnp.where(is_real, lse, _HIDDEN_SCORE)

    rows = jnp.shape(query)[:-1]
    out = out.reshape(*rows, out.shape[-1])
    return (out, lse.astype(out.dtype).reshape(rows)) if return_residual else out


def _with_batch(value: ArrayLike) -> Any:
    array = jnp.asarray(value)
    return array.reshape((1,) * (4 - array.ndim) + array.shape)


def _as_floats(bias: Any) -> Any:
    """jax.nn adds a bias of any dtype."""
    return bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(jnp.float32)


def _lengths(name: str, value: ArrayLike | None, batch: int) -> Any:
    if value is None:
        return None
    lengths = jnp.asarray(value)
    if lengths.shape != (batch,) or lengths.dtype != jnp.int32:
        text = f" is {lengths.dtype} of shape {lengths.shape}, but it must be int32 of ({batch},)"
        raise refusal(ValueError, name, text)
    return lengths
