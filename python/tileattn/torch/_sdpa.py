"""PyTorch's scaled_dot_product_attention on tileattn's kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.torch import inputs
from tileattn.torch import _sdpa_axes, _sdpa_checks, _sdpa_direct
from tileattn.torch._sdpa_checks import Refusal


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``torch.nn.functional.scaled_dot_product_attention``, computed by tileattn.

    Args:
        query: (..., heads, seq_q, dim). All axes before the last two are optional and broadcast.
        key: (..., heads, seq_k, dim).
        value: (..., heads, seq_k, dim_v).
        attn_mask: Broadcasts to (..., heads, seq_q, seq_k). Booleans keep on true; floats, in
            float32 or the dtype of query, are added to the scores and get a gradient. It may also
            be a ``causal_lower_right`` or ``causal_upper_left`` of ``torch.nn.attention.bias``.
        dropout_p: The chance that an attention probability is zeroed; the rest are scaled up.
        is_causal: Query ``i`` sees the keys ``j <= i``. It rules out ``attn_mask``.
        scale: The default is ``dim ** -0.5``.
        enable_gqa: Lets key and value have any number of heads that divides that of query.

    Returns:
        (..., heads, seq_q, dim_v). A row that sees no key gives 0.

    Raises:
        TypeError, ValueError: An argument is wrong, or tileattn cannot compute this call.
    """
    result = attempt(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if isinstance(result, Refusal):
        raise result.error(result.cause)
    return result


def attempt(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor | Refusal:
    """The output, or why there is none. A refused call has drawn no random number."""
    if mask is None and not torch.compiler.is_dynamo_compiling():
        out = _sdpa_direct.attend(query, key, value, dropout_p, is_causal, scale, enable_gqa)
        if isinstance(out, Tensor):
            return out
    q_offset = 0
    triangle = None if mask is None else _sdpa_checks.as_causal_bias(mask)
    if triangle is not None:
        mask = None
    refusal = _sdpa_checks.of_tensors(query, key, value, mask) or _sdpa_checks.of_options(
        mask is not None or triangle is not None, dropout_p, is_causal, scale, enable_gqa
    )
    if refusal is not None:
        return refusal

    check_storage(query=query, key=key, value=value, attn_mask=mask)
    device_type = "cuda" if query.is_cuda else "cpu"
    mask_shape = None
    if mask is not None:
        mask_shape, mask = mask.shape, _without_repeats(mask)
    if torch.is_autocast_enabled(device_type) and not query.is_meta:
        query, key, value, mask = inputs.autocast((query, key, value, mask), device_type)
    shapes = query.shape, key.shape, value.shape
    refusal = (
        _sdpa_checks.of_dtypes(query, key, value, mask)
        or _sdpa_checks.of_shapes(*shapes, mask_shape, enable_gqa)
        or (_sdpa_checks.of_gpu(query, value) if device_type == "cuda" else None)
    )
    if refusal is not None:
        return refusal

    if triangle is not None:
        is_causal = True
        if triangle.variant.name == "LOWER_RIGHT":
            q_offset = triangle.seq_len_kv - triangle.seq_len_q
            if triangle.seq_len_q != shapes[0][-2] or triangle.seq_len_kv != shapes[1][-2]:
                cause = "attn_mask is a causal_lower_right for other lengths than query and key's"
                return Refusal(ValueError, cause)
    options = (is_causal, q_offset, None if scale is None else float(scale), float(dropout_p))
    return _sdpa_axes.attend(query, key, value, mask, options)


def _without_repeats(mask: Tensor) -> Tensor:
    """Undoes `expand`, so that no cast or reshape writes the repeats out."""
    if inputs.any_requires_grad([mask]):  # each repeat is owed its own gradient
        return mask
    for axis, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[axis] > 1:
            mask = mask.narrow(axis, 0, 1)
    return mask
