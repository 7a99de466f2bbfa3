"""torch.ops.tileattn: the kernels as operators that a graph can hold. Importing registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch.utils.checkpoint
from torch import Tensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._core import Config
from tileattn._ops.backward import Results, backward
from tileattn._ops.call import Call
from tileattn._ops.forward import forward
from tileattn._ops.merge_kernels import merge_parts
from tileattn._ops.torch import derivatives, inputs
from tileattn._ops.torch.saved import forward_and_save, saved_words

_new_library: Callable[[str, str], Any] = torch.library.Library
_LIBRARY = _new_library("tileattn", "DEF")  # the operators last as long as it does

# No argument has a default, because the dispatcher would drop those that equal it.
CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? mask, Tensor? key_range, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seed, "
    "Tensor? q_offsets, SymInt? q_offset, bool causal, SymInt? window_left, SymInt? window_right, "
    "float? scale, float? softcap, float dropout, bool? deterministic, str? config, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k"
)
_ATTENTION_SCHEMA = f"({CALL_SCHEMA}) -> (Tensor, Tensor)"
# Also returns what it saves for the backward.
_TRAINING_SCHEMA = f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)"
# Returns d_q, d_k, d_v and whichever of d_bias and d_sinks is wanted.
_BACKWARD_SCHEMA = (
    "(Tensor out, Tensor lse, Tensor? saved, Tensor d_out, Tensor? d_lse, bool wants_d_bias, "
    f"bool wants_d_sinks, {CALL_SCHEMA}) -> Tensor[]"
)
_MERGE_SCHEMA = "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)"

_SMALLEST_BUDGET = 1e-9


def arguments_of(call: Call) -> tuple[Any, ...]:
    """As the schema orders them."""
    config = call.config._short_form if isinstance(call.config, Config) else call.config
    is_tensor = isinstance(call.q_offset, Tensor)
    left, right = (None, None) if call.window is None else call.window
    return (
        call.q, call.k, call.v, call.bias, call.sinks, call.alibi_slopes,
        call.mask, call.key_range, call.cu_seqlens_q, call.cu_seqlens_k, call.seed,
        call.q_offset if is_tensor else None, None if is_tensor else call.q_offset,
        call.causal, left, right, call.scale, call.softcap, call.dropout, call.deterministic,
        config, call.max_seqlen_q, call.max_seqlen_k,
    )  # fmt: skip


def call_of(arguments: Sequence[Any]) -> Call:
    (
        *arrays, q_offsets, q_offset, causal, left, right, scale, softcap, dropout, deterministic,
        config, max_seqlen_q, max_seqlen_k,
    ) = arguments  # fmt: skip
    packed = arrays[Call._fields.index("cu_seqlens_q")] is not None
    return Call._make((
        *arrays, q_offset if q_offsets is None else q_offsets, causal, (left, right), scale,
        softcap, dropout, deterministic, config, packed, max_seqlen_q, max_seqlen_k, True, None,
        False,
    ))  # fmt: skip


def _attention(*arguments: Any) -> Any:
    return forward(FRAMEWORK, call_of(arguments))


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Checks only what decides the results' shapes. The kernel's own checks follow when it runs."""
    call = call_of(arguments)
    for name, tensor in [("q", call.q), ("v", call.v)]:
        check_rank(name, tensor, 3 if call.packed else 4)
    return empty_results(call)


def _attention_for_training(*arguments: Any) -> Any:
    return forward_and_save(call_of(arguments))


def _fake_attention_for_training(*arguments: Any) -> tuple[Tensor, ...]:
    q, _, v = arguments[:3]
    return *_fake_attention(*arguments), q.new_empty(saved_words(q, v), dtype=torch.int32)


def check_rank(name: str, tensor: Tensor, rank: int) -> None:
    if tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} axes, but its shape is {tuple(tensor.shape)}")


def empty_results(call: Call) -> tuple[Tensor, Tensor]:
    *batch, seq_q, heads, _ = call.q.shape
    out = call.q.new_empty((*batch, seq_q, heads, call.v.shape[-1]))
    return out, call.q.new_empty((*batch, heads, seq_q), dtype=torch.float32)


def _autocast_attention(name: str, device_type: str, key: Any, *arguments: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        cast = inputs.autocast(arguments[:3], device_type)
        return getattr(torch.ops.tileattn, name).default(*cast, *arguments[3:])


def _trace_attention(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Has the compiler's partitioner save dropout's seed, which it might otherwise draw again.

    Every graph with a backward is traced through here, whatever recorded it first. Marking the draw
    for recomputation would not do: on a GPU it would then get a generator of its own, which neither
    `torch.manual_seed` nor a checkpoint around the compiled function resets.
    """
    results = mode.__torch_dispatch__(operator, types, arguments, keywords)
    seed = call_of(arguments).seed
    if seed is not None and isinstance(draw := mode.tracer.unwrap_proxy(seed), torch.fx.Proxy):
        draw.node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
        if torch._functorch.config.activation_memory_budget == 0:  # that ignores all marks
            mode.tracer.unwrap_proxy(results[0]).node.meta["memory_budget"] = _SMALLEST_BUDGET
    return results


def _save_attention(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    derivatives.save_attention(ctx, call_of(inputs), *output)


def _differentiate_attention(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: object
) -> Any:
    gradients = derivatives.attention_gradients(ctx, d_out, d_lse, backward_by_operator)
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


def backward_by_operator(
    call: Call, results: Results, wants_d_bias: bool, wants_d_sinks: bool
) -> list[Tensor | None]:
    operator = torch.ops.tileattn.attention_backward.default
    d_q, d_k, d_v, *rest = operator(*results, wants_d_bias, wants_d_sinks, *arguments_of(call))
    return [d_q, d_k, d_v, rest[0] if wants_d_bias else None, rest[-1] if wants_d_sinks else None]


def _attention_backward(*arguments: Any) -> list[Tensor]:
    results, wanted, call = Results(*arguments[:5]), arguments[5:7], call_of(arguments[7:])
    gradients = backward(FRAMEWORK, call, results, *wanted)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_attention_backward(*arguments: Any) -> list[Tensor]:
    (wants_d_bias, wants_d_sinks), call = arguments[5:7], call_of(arguments[7:])
    q = call.q
    sources = (
        q,
        call.k,
        call.v,
        call.bias if wants_d_bias else None,
        call.sinks if wants_d_sinks else None,
    )
    return [
        q.new_empty(source.shape, dtype=q.dtype if source.dtype == q.dtype else torch.float32)
        for source in sources
        if source is not None
    ]


def _fake_merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def _save_merge(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    derivatives.save_merge(ctx, *inputs)


def _differentiate_merge(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
    gradients = list(derivatives.merge_gradients(ctx, d_out, d_lse))
    return gradients[: len(gradients) // 2], gradients[len(gradients) // 2 :]


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tileattn::{name}", fake, lib=_LIBRARY)


def _register() -> None:
    define("attention", _ATTENTION_SCHEMA, _attention, _fake_attention)
    define(
        "attention_for_training",
        _TRAINING_SCHEMA,
        _attention_for_training,
        _fake_attention_for_training,
    )
    define("attention_backward", _BACKWARD_SCHEMA, _attention_backward, _fake_attention_backward)
    define("merge", _MERGE_SCHEMA, functools.partial(merge_parts, FRAMEWORK), _fake_merge)
    for name, differentiate, save in [
        ("attention", _differentiate_attention, _save_attention),
        ("attention_for_training", _differentiate_attention, _save_attention),
        ("merge", _differentiate_merge, _save_merge),
    ]:
        torch.library.register_autograd(
            f"tileattn::{name}", differentiate, setup_context=save, lib=_LIBRARY
        )
    for name in ("attention", "attention_for_training"):
        for device_type, key in [("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")]:
            dispatch_key = getattr(torch._C.DispatchKey, key)
            cast = functools.partial(_autocast_attention, name, device_type, dispatch_key)
            _LIBRARY.impl(name, cast, key)
        if hasattr(torch.library, "register_torch_dispatch"):  # from torch 2.5
            torch.library.register_torch_dispatch(
                f"tileattn::{name}", ProxyTorchDispatchMode, _trace_attention, lib=_LIBRARY
            )


_register()
