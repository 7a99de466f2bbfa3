"""RoPE for the queries that meet the keys of a cache."""

from __future__ import annotations

from tileattn._arguments import as_bool
from tileattn._arrays.base import Array
from tileattn._ops.call import Rope, Signature
from tileattn._ops.dispatch import Operation, dispatch

_ROPE = Operation("apply_rope", "x", Signature(Rope))


def apply_rope(
    x: Array, cos: Array, sin: Array, positions: Array, *, interleaved: bool = False
) -> Array:
    """A copy of x with each token rotated as ``append_kv`` rotates a key, for inference only.

    Args:
        x: (batch, seq, heads, dim) or (total, heads, dim). On a GPU, dim is a multiple of 8.
        cos: (positions, n), in float32 or the dtype of x. The first ``2 * n`` elements of each
            head are rotated.
        sin: Likewise.
        positions: int32 or int64, which broadcast to the axes before the heads. One outside the
            tables is refused on the CPU, and makes its token NaN on a GPU.
        interleaved: Whether the rotated pairs are neighbours, not ``n`` apart.

    Raises:
        TypeError, ValueError: An argument is not accepted.
        RuntimeError: The driver, the compiler or the GPU failed.
    """
    values = x, cos, sin, positions, as_bool("interleaved", interleaved)
    result: Array = dispatch(_ROPE, x, values)
    return result
