"""The calls on a KV cache, for torch's tensors. Importing registers their operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops import paged_kernels as _paged_kernels
from tileattn._ops.call import Append, Call, Paging
from tileattn._ops.torch import inputs, operators, traced

_PAGING_SCHEMA = "Tensor seqlens_k, Tensor? page_table, Tensor? cu_seqlens, bool check"
_PAGING_COUNT = len(Paging._fields)
_ATTENTION_SCHEMA = (
    f"({_PAGING_SCHEMA}, bool batch_invariant, {operators.CALL_SCHEMA}) -> (Tensor, Tensor)"
)
_APPEND_SCHEMA = (
    "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? rotary_cos, "
    f"Tensor? rotary_sin, bool rotary_interleaved, {_PAGING_SCHEMA}) -> ()"
)


def attention_paged(call: Call, paging: Paging, batch_invariant: bool) -> Any:
    names = ("q", "k_cache", "v_cache", "sinks", "alibi_slopes", "out")
    floats = (call.q, call.k, call.v, call.sinks, call.alibi_slopes, call.out)
    inputs.refuse_gradients("attention_paged", zip(names, floats, strict=True))
    if not traced.is_recorded():
        return _paged_kernels.attention_paged(FRAMEWORK, call, paging, batch_invariant)
    traced.check_what_the_schema_cannot(call)
    arguments = (*paging, batch_invariant, *operators.arguments_of(call))
    return traced.as_asked(call, *torch.ops.tileattn.attention_paged.default(*arguments))


def append_kv(append: Append, paging: Paging) -> None:
    inputs.refuse_gradients("append_kv", zip(Append._fields, append, strict=True))
    if traced.is_recorded():
        torch.ops.tileattn.append_kv.default(*append, *paging)
    else:
        _paged_kernels.append_kv(FRAMEWORK, append, paging)


def _attention_arguments(arguments: tuple[Any, ...]) -> tuple[Call, Paging, bool]:
    batch_invariant, *call = arguments[_PAGING_COUNT:]
    return operators.call_of(call), Paging(*arguments[:_PAGING_COUNT]), batch_invariant


def _attention_operator(*arguments: Any) -> Any:
    return _paged_kernels.attention_paged(FRAMEWORK, *_attention_arguments(arguments))


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, paging, _ = _attention_arguments(arguments)
    operators.check_rank("q", call.q, 4 if paging.cu_seqlens is None else 3)
    operators.check_rank("v_cache", call.v, 4)
    return operators.empty_results(call)


def _append_operator(*arguments: Any) -> None:
    append, paging = Append(*arguments[:-_PAGING_COUNT]), Paging(*arguments[-_PAGING_COUNT:])
    _paged_kernels.append_kv(FRAMEWORK, append, paging)


operators.define("attention_paged", _ATTENTION_SCHEMA, _attention_operator, _fake_attention)
operators.define("append_kv", _APPEND_SCHEMA, _append_operator, lambda *_: None)
