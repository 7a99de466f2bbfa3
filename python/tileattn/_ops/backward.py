"""The backward kernels on any arrays, below autograd."""

from __future__ import annotations

from typing import Any, NamedTuple

from tileattn import _core
from tileattn._arrays import FRAMEWORK_BY_TYPE, find_framework
from tileattn._arrays.base import Array, Framework
from tileattn._ops.call import Call, call_with_seed
from tileattn._ops.staging import StagedCall


class Results(NamedTuple):
    """What the forward returned, and the loss's gradients with respect to that."""

    out: Any
    lse: Any
    saved: Any  # if None, the forward runs again
    d_out: Any
    d_lse: Any = None


class Gradients(NamedTuple):
    """New contiguous arrays. `d_bias` and `d_sinks` are float32 unless they have the dtype of q."""

    d_q: Any
    d_k: Any
    d_v: Any
    d_bias: Any = None
    d_sinks: Any = None


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    *,
    saved: Array | None = None,
    d_lse: Array | None = None,
    wants_d_bias: bool = True,
    wants_d_sinks: bool = True,
    **options: Any,
) -> Gradients:
    """The gradients of a call of `attention` or, given `cu_seqlens_*`, of `attention_varlen`.

    `options` are that call's and, with dropout, its `seed`: one int64 in an array like q. `out` and
    `lse` are its results, or those of a merge that it was a part of; the gradients are then that
    part's share. `saved` is the third result of a call with `saves`.
    """
    framework = FRAMEWORK_BY_TYPE.get(type(q)) or find_framework("q", q)
    call, results = call_with_seed(q, k, v, **options), Results(out, lse, saved, d_out, d_lse)
    return Gradients(*backward(framework, call, results, wants_d_bias, wants_d_sinks))


def backward(
    framework: Framework[Any], call: Call, results: Results, wants_d_bias: bool, wants_d_sinks: bool
) -> tuple[Any, ...]:
    """The fields of `Gradients`."""
    if call.deterministic is None and framework.wants_determinism():
        call = call._replace(deterministic=True)
    request = (call, results, wants_d_bias, wants_d_sinks)
    exchange = framework.exchange
    gradients = None if exchange is None else _core.backward_of_tensors(exchange, *request)
    return staged_backward(framework, *request) if gradients is None else gradients


def staged_backward(
    framework: Framework[Any], call: Call, results: Results, wants_d_bias: bool, wants_d_sinks: bool
) -> Gradients:
    staged = StagedCall(framework, call)
    result_views = _stage_results(staged, call, results)

    def gradient_of(name: str, is_wanted: bool = True) -> Any:
        array = staged.arrays.get(name)
        if array is None or not is_wanted:
            return None
        return framework.empty(call.q, array.shape, fp32=framework.dtype_name(array) == "float32")

    d_q, d_k, d_v = map(gradient_of, "qkv")
    d_bias, d_sinks = gradient_of("bias", wants_d_bias), gradient_of("sinks", wants_d_sinks)
    gradient_views = tuple(
        None if gradient is None else framework.view(name, gradient)
        for name, gradient in zip(Gradients._fields, (d_q, d_k, d_v, d_bias, d_sinks), strict=True)
    )
    floats = _core.backward_workspace_floats(staged.call, result_views, gradient_views)
    _core.backward(
        staged.call,
        result_views,
        gradient_views,
        staged.add_workspace(floats) if floats else None,
        framework.current_stream(call.q),
    )

    dim, dim_v = call.q.shape[-1], call.v.shape[-1]
    d_q, d_k = staged.unpadded(d_q, dim), staged.unpadded(d_k, dim)
    return Gradients(d_q, d_k, staged.unpadded(d_v, dim_v), d_bias, d_sinks)


def _stage_results(staged: StagedCall[Any], call: Call, results: Results) -> Results:
    def stage_rows(name: str, array: Any) -> _core.View:
        view = staged.view(name, array)
        # Padding would hide a wrong head dim from the library's own check.
        if tuple(array.shape) != (shape := (*call.q.shape[:-1], call.v.shape[-1])):
            raise ValueError(f"{name} has shape {tuple(array.shape)}, but it must be {shape}")
        return staged.add_rows(name, array, view)

    return Results(
        stage_rows("out", results.out),
        staged.add_operand("lse", results.lse),
        None if results.saved is None else staged.add_operand("saved", results.saved),
        stage_rows("d_out", results.d_out),
        None if results.d_lse is None else staged.add_operand("d_lse", results.d_lse),
    )
