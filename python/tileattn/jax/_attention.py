"""tileattn.attention for JAX arrays. Its options are rows of the core's table."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy

from tileattn import _core
from tileattn._arguments import as_bool, as_probability, refusal, wrong_type
from tileattn._arrays.dtypes import LOGITS, result_dtype
from tileattn._ops.call import requested
from tileattn.jax._kernel import Kernel, checked_scale
from tileattn.jax._primitive import attend

if TYPE_CHECKING:
    from jax.typing import ArrayLike

_KINDS = {option.name: option.kind for option in _core.OPTIONS}
_ARRAYS = (jax.Array, numpy.ndarray)

# For each kind of option, the hashable form of a value that the core has accepted.
_PLAIN: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("flag", "optional_flag"), bool),
    **dict.fromkeys(("real", "probability", "scale"), float),
    "offset": operator.index,
    "window": lambda sides: tuple(None if keys is None else int(keys) for keys in sides),
    "config": str,
}


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    window: Sequence[SupportsIndex | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    dropout: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    key_range: ArrayLike | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    q_scale: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    key_indices: ArrayLike | None = None,
    return_lse: bool = False,
    return_max_scores: bool = False,
    config: _core.Config | str | None = None,
) -> Any:
    """``tileattn.attention`` for JAX arrays, with the same arguments, axes and results.

    It works under ``jit``, ``grad``, ``vmap`` and ``shard_map``. Gradients flow from the output and
    the log-sum-exp to q, k, v, the bias and the sinks. Arrays may be traced, and every other
    argument must be static.

    Args:
        dropout_rng: The PRNG key that draws dropout's mask. A ``dropout`` above 0 needs it.
        deterministic: Whether the gradients must have the same bits on every run.

    Raises:
        TypeError, ValueError: An argument is not accepted. This comes when the call is traced or,
            for a limit that only GPUs have, when it is lowered.
    """
    given = {
        "causal": causal, "window": window, "scale": scale, "softcap": softcap,
        "alibi_slopes": alibi_slopes, "sinks": sinks, "bias": bias, "mask": mask,
        "q_offset": q_offset, "key_range": key_range, "deterministic": deterministic,
        "batch_invariant": batch_invariant, "q_scale": q_scale, "k_scale": k_scale,
        "v_scale": v_scale, "key_indices": key_indices, "config": config,
    }  # fmt: skip
    operands = {"q": as_array("q", q), "k": as_array("k", k), "v": as_array("v", v)}
    options = {}
    for name, value in given.items():
        kind = _KINDS[name]
        if value is None and kind != "flag":
            continue
        if kind == "tensor" or (kind in ("offset", "scale") and isinstance(value, _ARRAYS)):
            operands[name] = _readable(name, as_array(name, value), operands["q"])
        else:
            options[name] = as_static(name, value)
    if probability := as_probability("dropout", as_static("dropout", dropout)):
        options["dropout"], operands["seed"] = probability, _seed_from(dropout_rng)

    # The default is fixed here, because a GPU's head dim may be padded.
    options["scale"] = checked_scale(options, operands)
    plain = tuple((name, _PLAIN[_KINDS[name]](value)) for name, value in options.items())
    maxima = ("max_scores",) if as_bool("return_max_scores", return_max_scores) else ()
    returns_lse = as_bool("return_lse", return_lse)
    results = attend(Kernel(tuple(operands), ("out", "lse", *maxima), plain), operands)
    constants = [jax.lax.stop_gradient(results[name]) for name in maxima]
    return requested(results["out"], results["lse"], returns_lse, constants)


def as_array(name: str, value: object) -> Any:
    if not isinstance(value, _ARRAYS):
        raise wrong_type(name, value, "a JAX or NumPy array")
    return jnp.asarray(value)


def as_static(name: str, value: Any) -> Any:
    """An array of one known number becomes that number."""
    if isinstance(value, (tuple, list)):
        return tuple(as_static(name, part) for part in value)
    if isinstance(value, jax.core.Tracer):
        text = " is traced, but it must be static: use Python's arithmetic, or static_argnames"
        raise refusal(TypeError, name, text)
    return value.item() if isinstance(value, _ARRAYS) and value.ndim == 0 else value


def _readable(name: str, array: Any, q: Any) -> Any:
    """The kernels read logits in float32 or the output's dtype."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if name in LOGITS and is_float and array.dtype.name != result_dtype(q.dtype.name):
        return array.astype(jnp.float32)
    return array


def _seed_from(key: Any) -> Any:
    if key is None:
        raise refusal(ValueError, "dropout", " is above 0, so it needs a PRNG key in dropout_rng")
    return jax.lax.bitcast_convert_type(jax.random.bits(key, (2,), jnp.uint32), jnp.int32)
