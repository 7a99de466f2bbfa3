"""tileattn as the kernels of aten's flash-attention operators. They run below autograd.

As in flash-attn, `is_causal` is aligned bottom-right here, and a negative window side is unbounded.
Outputs and gradients have the strides of `empty_like` their inputs, as the meta kernels promise.
The kernels take the arguments of the newest torch; an older one leaves some out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK, check_storage
from tileattn._ops.call import PACKED, PAGED, Call, Results
from tileattn._ops.kernels import backward, forward
from tileattn._ops.torch import inputs
from tileattn._ops.torch.derivatives import forward_and_save, saved_words


def register() -> None:
    add = getattr(torch.nn.attention, "register_flash_attention_impl", None)
    if add is not None:
        add("tileattn", register_fn=Activation)


class Activation:
    """Replaces the operators' kernels until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        new_library: Callable[[str, str], Any] = torch.library.Library
        self._library = new_library("aten", "IMPL")
        for name, kernel in [
            ("_flash_attention_forward", flash_forward),
            ("_flash_attention_forward_no_dropout_inplace", flash_forward_into),
            ("_flash_attention_backward", flash_backward),
            ("_scaled_dot_product_flash_attention", sdpa_forward),
            ("_scaled_dot_product_flash_attention_backward", sdpa_backward),
        ]:
            if hasattr(torch.ops.aten, name):
                self._library.impl(name, kernel, dispatch_key)

    def remove(self) -> None:
        self._library._destroy()


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """On (batch, seq, heads, dim) or, with `cum_seq_*`, on (total, heads, dim)."""
    if return_debug_mask:
        raise ValueError("return_debug_mask is set, but tileattn never stores the probabilities")
    inputs.refuse_fp8("key", key, "this operator")
    is_forward_only = seqused_k is not None or alibi_slopes is not None
    if is_forward_only and inputs.any_requires_grad([query, key, value]):
        raise ValueError(
            "seqused_k or alibi_slopes is given and a tensor requires grad, but aten's backward "
            "takes neither; use tileattn.attention or tileattn.attention_varlen"
        )
    rng_state = query.new_zeros(2, dtype=torch.int64)
    if dropout_p != 0:
        rng_state[:1] = FRAMEWORK.draw_seed(query)
    call = _call(
        query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, rng_state,
        scale, window_size_left, window_size_right,
    )  # fmt: skip
    out = _empty_output(query, value) if out is None else out
    call = call._replace(
        alibi_slopes=alibi_slopes, batch_invariant=bool(num_splits), return_lse=True, out=out
    )
    unused = query.new_empty((), dtype=torch.uint64)
    if block_table is not None:
        _, lse = _forward_on_pages(call, seqused_k, block_table)
    elif is_forward_only or not inputs.any_requires_grad([query, key, value]):
        _, lse = forward(FRAMEWORK, call if seqused_k is None else _with_used_keys(call, seqused_k))
    else:
        _, lse, saved = forward_and_save(call)
        if saved.numel():  # it travels as the storage of the one result that aten has no use for
            unused.set_(saved.untyped_storage(), 0, (), ())
    return out, lse, rng_state.view(torch.uint64), unused, query.new_empty(0)


def flash_forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Returns the log-sum-exp."""
    options["out"] = out
    return flash_forward(*arguments, **options)[1]


def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _call(
        query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, rng_state,
        scale, window_size_left, window_size_right,
    )  # fmt: skip
    results = Results(out, logsumexp, _saved_behind(unused, query, value), grad_out, grad_logsumexp)
    d_q, d_k, d_v, *_ = backward(FRAMEWORK, call, results, False, False)
    return _laid_out_like(query, d_q), _laid_out_like(key, d_k), _laid_out_like(value, d_v)


def sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, None, None, int, int, Tensor, Tensor, Tensor]:
    """On (batch, heads, seq, dim)."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    lengths = q.shape[1], k.shape[1]
    out, lse, rng_state, unused, debug_mask = flash_forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, None, None, *lengths, rng_state, unused, debug_mask


def sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`rest` is as in `flash_backward`."""
    d_out, q, k, v, out = (tensor.transpose(1, 2) for tensor in (grad_out, query, key, value, out))
    d_q, d_k, d_v = flash_backward(d_out, q, k, v, out, *rest, scale=scale)
    return d_q.transpose(1, 2), d_k.transpose(1, 2), d_v.transpose(1, 2)


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    scale: float | None,
    left: int | None,
    right: int | None,
) -> Call:
    window = tuple(None if side is None or side < 0 else side for side in (left, right))
    seed = rng_state.view(torch.int64)[:1] if dropout_p != 0 else None
    call = Call(q, k, v, seed=seed, causal=is_causal, window=window, scale=scale, dropout=dropout_p)
    if cum_seq_q is None and cum_seq_k is None:
        return call
    return call._replace(
        kind=PACKED,
        cu_seqlens_q=cum_seq_q,
        cu_seqlens_k=cum_seq_k,
        max_seqlen_q=max_q,
        max_seqlen_k=max_k,
    )


def _saved_behind(unused: Tensor, q: Tensor, v: Tensor) -> Tensor | None:
    """None if the forward saw no tensor that requires grad, or if `unused` was copied since."""
    storage = unused.untyped_storage()
    if unused.device != q.device or storage.nbytes() != 4 * saved_words(q, v):
        return None
    saved: Tensor = q.new_empty(0, dtype=torch.int32).set_(storage)
    return saved


def _with_used_keys(call: Call, used: Tensor) -> Call:
    """Each sequence's keys end after `used` of them."""
    check_storage(seqused_k=used)
    if call.kind != PACKED:
        key_range = torch.stack([torch.zeros_like(used), used], dim=1)
        return call._replace(key_range=key_range, q_offset=used - call.q.shape[1])
    # The unused keys become sequences of their own, without queries.
    starts = call.cu_seqlens_k[:-1]
    return call._replace(
        cu_seqlens_q=torch.stack([call.cu_seqlens_q[:-1], call.cu_seqlens_q[1:]], dim=1).flatten(),
        cu_seqlens_k=torch.stack([starts, starts + used], dim=1).flatten(),
    )


def _forward_on_pages(call: Call, used: Tensor | None, table: Tensor) -> Any:
    if used is None:
        raise ValueError("block_table is given, but it needs seqused_k")
    if call.dropout != 0:
        raise ValueError(f"dropout_p is {call.dropout}, but with block_table it must be 0")
    on_cache = call._replace(
        kind=PAGED, seqlens_k=used, page_table=table, cu_seqlens=call.cu_seqlens_q,
        cu_seqlens_q=None, cu_seqlens_k=None,
    )  # fmt: skip
    return forward(FRAMEWORK, on_cache)


def _empty_output(q: Tensor, v: Tensor) -> Tensor:
    if q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q)
    # A broadcast axis goes outermost.
    order = sorted(range(q.dim()), key=lambda axis: q.stride(axis) or math.inf)[::-1]
    shape = (*q.shape[:-1], v.shape[-1])
    return torch.empty_permuted(shape, order, dtype=q.dtype, device=q.device)


def _laid_out_like(model: Tensor, gradient: Tensor) -> Tensor:
    if model.stride() == gradient.stride():
        return gradient
    target = torch.empty_like(model)
    return gradient if target.stride() == gradient.stride() else target.copy_(gradient)
