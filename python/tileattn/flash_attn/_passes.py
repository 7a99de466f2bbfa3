"""flash-attn's forward and backward passes, which packages call from their own autograd functions.

ring-flash-attn reads their parameters with `inspect`, so they are plain functions, and no
parameter is keyword-only.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileattn._arguments import as_probability
from tileattn._arrays.torch_tensors import FRAMEWORK, check_storage
from tileattn._ops import kernels
from tileattn._ops.call import PACKED, Call, Results
from tileattn._ops.torch import operators, traced
from tileattn._ops.torch.inputs import check_tensor, refuse_fp8
from tileattn.flash_attn._calls import (
    as_integer,
    attend,
    check_device,
    check_indices,
    check_same_dtype,
    renamed,
    score_options,
)
from tileattn.flash_attn._forward_only import without_backward
from tileattn.flash_attn._used import only_used_rows
from tileattn.flash_attn._varlen import PAGED_NAMES, add_hints, attend_blocks, paging

_Forward = tuple[Tensor, Tensor, None, Tensor]
_NAMES = {"d_out": "dout", "lse": "softmax_lse", "seed": "rng_state"}
_NO_BACKWARD = (
    "_flash_attn_forward and _flash_attn_varlen_forward are not differentiable; "
    "call flash_attn_func or flash_attn_varlen_func, or run their backward functions yourself"
)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Forward:
    """The forward of ``flash_attn_func``. It returns ``(out, softmax_lse, None, rng_state)``."""
    window, training = (window_size_left, window_size_right), (dropout_p, False)
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, training)
    return _forward(q, k, v, options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> _Forward:
    """The forward of ``flash_attn_varlen_func``, with the results of ``_flash_attn_forward``.

    A sequence's keys are those from ``leftpad_k`` up to ``seqused_k``, which are both (batch,).
    """
    check_tensor("q", q)
    window, training = (window_size_left, window_size_right), (dropout_p, False)
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, training)
    options["batch_invariant"] = bool(as_integer("num_splits", num_splits) > 0)
    if block_table is not None:
        if as_probability("dropout_p", options.pop("dropout")):
            raise ValueError(f"dropout_p is {dropout_p}, but with block_table it must be 0")
        if leftpad_k is not None:
            raise ValueError("leftpad_k is given, but with block_table it must be None")
        options |= paging(q, cu_seqlens_q, cu_seqlens_k, block_table)
        if seqused_k is not None:
            check_indices("seqused_k", seqused_k, cu_seqlens_q.shape[0] - 1, q)
            options["seqlens_k"] = seqused_k
        out, lse, _ = attend(attend_blocks, (q, k, v), options, True, PAGED_NAMES)
        return out, lse, None, _unused_state(q)
    _add_packing(options, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _forward(q, k, v, only_used_rows(q, options, None, seqused_k, leftpad_k))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Writes the gradients of ``_flash_attn_forward`` to ``dq``, ``dk`` and ``dv``.

    ``out`` and ``softmax_lse`` may be merged from this block of keys and others. Then ``dk`` and
    ``dv`` are this block's gradients, and ``dq`` is its term of the sum over all blocks.
    """
    window, training = (window_size_left, window_size_right), (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, training)
    _backward((q, k, v), Results(out, softmax_lse, None, dout), (dq, dk, dv), options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """``_flash_attn_backward`` for ``_flash_attn_varlen_forward``."""
    window, training = (window_size_left, window_size_right), (dropout_p, deterministic)
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, training)
    _add_packing(options, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    _backward((q, k, v), Results(out, softmax_lse, None, dout), (dq, dk, dv), options, rng_state)


def _add_packing(
    options: dict[str, Any], offsets_q: Tensor, offsets_k: Tensor, max_q: int, max_k: int
) -> None:
    check_tensor("cu_seqlens_q", offsets_q)
    check_tensor("cu_seqlens_k", offsets_k)
    options.update(kind=PACKED, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k)
    add_hints(options, max_q, max_k)


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    for name, tensor in [("q", q), ("k", k), ("v", v)]:
        check_tensor(name, tensor)
    refuse_fp8("k", k, "tileattn.flash_attn")
    options["dropout"] = as_probability("dropout_p", options["dropout"])


def _forward(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> _Forward:
    _check_inputs(q, k, v, options)
    if options["dropout"]:
        seed = options["seed"] = FRAMEWORK.draw_seed(q)
        rng_state = torch.nn.functional.pad(seed.reshape(1), (0, 1))
    else:
        rng_state = _unused_state(q)
    try:
        out, lse = without_backward(_NO_BACKWARD, _attend, q, k, v, options)
    except (TypeError, ValueError) as error:
        raise renamed(error, _NAMES) from None
    return out, lse, None, rng_state


def _unused_state(q: Tensor) -> Tensor:
    """Without dropout nothing reads it, so it is not worth a kernel."""
    return q.new_empty(2, dtype=torch.int64)


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    call = Call(q, k, v, return_lse=True, **options)
    if not traced.is_recorded():
        return kernels.forward(FRAMEWORK, call)
    # The backward is given the same tensors, so autocast must leave them alone.
    with torch.autocast(q.device.type, enabled=False):
        return traced.attention(call)


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    results: Results,
    targets: tuple[Tensor | None, ...],
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> None:
    _check_inputs(*inputs, options)
    for name, tensor in [
        ("dout", results.d_out),
        ("out", results.out),
        ("softmax_lse", results.lse),
    ]:
        check_tensor(name, tensor)
    for name, tensor, target in zip("qkv", inputs, targets, strict=True):
        if target is not None:
            _check_target(name, tensor, target)
    if options["dropout"]:
        if rng_state is None:
            raise ValueError("rng_state is None, but with dropout it must be that of the forward")
        check_indices("rng_state", rng_state, 2, inputs[0])
        options["seed"] = rng_state[:1]

    call = Call(*inputs, **options)
    with torch.no_grad():
        try:
            if traced.is_recorded():
                gradients = tuple(operators.backward_by_operator(call, results, False, False, ()))
            else:
                gradients = kernels.backward(FRAMEWORK, call, results, False, False)
        except (TypeError, ValueError) as error:
            raise renamed(error, _NAMES) from None
        for target, gradient in zip(targets, gradients[:3], strict=True):
            if target is not None:
                target.copy_(gradient)


def _check_target(name: str, tensor: Tensor, target: Tensor) -> None:
    """A copy would broadcast, convert and change devices without a word."""
    check_tensor(f"d{name}", target)
    if target.shape != tensor.shape:
        raise ValueError(
            f"d{name} has shape {tuple(target.shape)}, "
            f"but it must be that of {name}, {tuple(tensor.shape)}"
        )
    check_same_dtype(f"d{name}", target, name, tensor)
    check_device(f"d{name}", target, tensor)
    check_storage(**{f"d{name}": target})
