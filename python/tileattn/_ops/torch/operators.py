"""torch.ops.tileattn: the kernels as operators that a graph can hold. Importing registers them."""

from __future__ import annotations

import functools
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch.utils.checkpoint
from torch import Tensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from tileattn import _core
from tileattn._arguments import as_bool, refusal
from tileattn._arrays.dtypes import CAPTURED
from tileattn._arrays.torch_tensors import FRAMEWORK, is_fp8, result_dtype_of
from tileattn._core import Config
from tileattn._functions.tape import Trace
from tileattn._ops import kernels
from tileattn._ops.call import (
    DENSE,
    DIFFERENTIABLE_COUNT,
    FUNCTIONS,
    PACKED,
    PAGED,
    Append,
    Call,
    Classify,
    Gradients,
    Merge,
    Results,
    Rope,
    Signature,
)
from tileattn._ops.torch import derivatives, flops, inputs
from tileattn._ops.torch.derivatives import forward_and_save, saved_words

_new_library: Callable[[str, str], Any] = torch.library.Library
_LIBRARY = _new_library("tileattn", "DEF")  # the operators last as long as it does

# The arguments that an option of each kind becomes.
_SCHEMA_OF_KIND = {
    "input": ["Tensor {0}"],
    "tensor": ["Tensor? {0}"],
    "required_tensor": ["Tensor? {0}"],
    "offset": ["Tensor? {0}s", "SymInt? {0}"],
    "flag": ["bool {0}"],
    "optional_flag": ["bool? {0}"],
    "integer": ["SymInt? {0}"],
    "real": ["float? {0}"],
    "probability": ["float {0}"],
    "window": ["SymInt? {0}_left", "SymInt? {0}_right"],
    "config": ["str? {0}"],
    "scale": ["Tensor? {0}s", "float? {0}"],
    "dtype": ["ScalarType? {0}"],
    "function": [
        "str? {0}",
        "SymInt[]? {0}_integers",
        "float[]? {0}_reals",
        "Tensor[]? {0}_arrays",
    ],
}
# Saved programs pass these by position, so they never move. Every other option follows them with a
# default, in the order of the table.
_REQUIRED = (
    "q", "k", "v", "bias", "sinks", "alibi_slopes", "mask", "key_range", "cu_seqlens_q",
    "cu_seqlens_k", "seed", "q_offset", "causal", "window", "scale", "softcap", "dropout",
    "deterministic", "config", "max_seqlen_q", "max_seqlen_k",
)  # fmt: skip
_REQUIRED_PAGED = ("seqlens_k", "page_table", "cu_seqlens", "check", "batch_invariant", *_REQUIRED)
SCALES = ("q_scale", "k_scale", "v_scale")
_SMALLEST_BUDGET = 1e-9
# Saved programs also count on an operator's results, so one more result takes another operator.
WITH_MAX_SCORES = "_with_max_scores"


def _options_of(required: Sequence[str], calls: int) -> tuple[tuple[str, str], ...]:
    """The names and kinds of the options of the operator for these kinds of call, in order."""
    kinds = dict.fromkeys("qkv", "input") | {option.name: option.kind for option in _core.OPTIONS}
    taken = [option.name for option in _core.OPTIONS if option.calls & calls]
    options = [(name, kinds[name]) for name in dict.fromkeys([*required, *taken])]
    # With FP8 queries `out` decides the result's dtype. This is no option, and keeps its place.
    options.insert(options.index(("v_scale", "scale")) + 1, ("out_dtype", "dtype"))
    return tuple(options)


_UNPAGED, _PAGED = _options_of(_REQUIRED, DENSE | PACKED), _options_of(_REQUIRED_PAGED, PAGED)


def _schema_of(options: Sequence[tuple[str, str]], required: Sequence[str]) -> str:
    return ", ".join(
        argument.format(name) + ("" if name in required else f"={Call._field_defaults.get(name)}")
        for name, kind in options
        for argument in _SCHEMA_OF_KIND[kind]
    )


def arguments_of(call: Call) -> tuple[Any, ...]:
    """As the schema of the call's operator has them. Refuses what that would convert silently."""
    if call.kind == PACKED and (call.cu_seqlens_q is None or call.cu_seqlens_k is None):
        text = " is None, but both must be tensors"
        raise refusal(TypeError, "cu_seqlens_q", " or ", "cu_seqlens_k", text)
    arguments: list[Any] = []
    for name, kind in _PAGED if call.kind == PAGED else _UNPAGED:
        value = getattr(call, "out" if kind == "dtype" else name)
        if kind in ("offset", "scale"):
            arguments += _tensor_and_number(value)
        elif kind == "dtype":
            arguments.append(value.dtype if value is not None and is_fp8(call.q) else None)
        elif kind == "function":
            arguments += parts_of(value)
        elif kind == "window":
            arguments += [None, None] if value is None else _sides_of(value)
        elif kind == "flag" or (kind == "optional_flag" and value is not None):
            arguments.append(as_bool(name, value))
        else:
            arguments.append(value._short_form if isinstance(value, Config) else value)
    return tuple(arguments)


def parts_of(trace: Trace | None) -> list[Any]:
    """An empty list is passed as None, since autograd would take it for one of tensors."""
    if trace is None:
        return [None] * len(Trace._fields)
    return [trace.code, *[list(part) if len(part) > 0 else None for part in trace[1:]]]


def _trace_of(code: str, *lists: Sequence[Any] | None) -> Trace:
    """The reverse of `parts_of`."""
    return Trace._make([code, *(part or [] for part in lists)])


def append_arguments_of(append: Append) -> tuple[Any, ...]:
    *others, k_scale, v_scale = append
    return (*others, *_tensor_and_number(k_scale), *_tensor_and_number(v_scale))


def _append_of(arguments: Sequence[Any]) -> Append:
    """The reverse of `append_arguments_of`. The dispatcher drops last arguments that are None."""
    values = [*arguments, *[None] * (len(Append._fields) + 2 - len(arguments))]
    *others, k_scales, k_scale, v_scales, v_scale = values
    return Append._make((*others, _either(k_scales, k_scale), _either(v_scales, v_scale)))


def _tensor_and_number(value: object) -> list[Any]:
    return [value, None] if isinstance(value, Tensor) else [None, value]


def _either(tensor: Tensor | None, number: object) -> object:
    return number if tensor is None else tensor


def _sides_of(window: object) -> list[Any]:
    if isinstance(window, (tuple, list)) and len(window) == 2:
        return list(window)
    text = f" is {reprlib.repr(window)}, but it must be a pair (left, right) or None"
    raise refusal(TypeError, "window", text)


def _reader_of(schema: str) -> Callable[[Sequence[Any]], Call]:
    """The reverse of `arguments_of`."""
    declared = torch._C.parse_schema(f"call({schema}) -> ()").arguments
    names = [argument.name for argument in declared]
    defaults = tuple(argument.default_value for argument in declared)
    split_ones = operator.itemgetter(
        *map(names.index, ("q_offsets", "q_offset", "window_left", "window_right", "cu_seqlens_q"))
    )
    signature = Signature(Call, [*names, "q_offset", "window", "kind", "return_lse", *SCALES])
    scale_places = [names.index(f"{name}s") for name in SCALES]
    dtype_place = names.index("out_dtype")
    function_places = {name: names.index(name) for name in FUNCTIONS}
    first_function = min(function_places.values())
    is_paged = "seqlens_k" in names

    def call_of(arguments: Sequence[Any]) -> Call:
        offsets, offset, left, right, starts = split_ones(arguments)
        kind = PAGED if is_paged else DENSE if starts is None else PACKED
        # The dispatcher drops the last arguments where they equal their defaults.
        values = (*arguments, *defaults[len(arguments) :])
        scales = [_either(values[place], values[place + 1]) for place in scale_places]
        joined = (_either(offsets, offset), (left, right), kind, True, *scales)
        call: Call = signature.bind((*values, *joined))
        if len(arguments) > first_function:
            for name, place in function_places.items():
                if values[place] is not None:
                    parts: Sequence[Any] = values[place : place + len(Trace._fields)]
                    call = call._replace(**{name: _trace_of(*parts)})
        if values[dtype_place] is None:
            return call
        shape = (*call.q.shape[:-1], call.v.shape[-1])
        return call._replace(out=call.q.new_empty(shape, dtype=values[dtype_place]))

    return call_of


_CALL_SCHEMA, _PAGED_SCHEMA = _schema_of(_UNPAGED, _REQUIRED), _schema_of(_PAGED, _REQUIRED_PAGED)
_call_of, _paged_call_of = _reader_of(_CALL_SCHEMA), _reader_of(_PAGED_SCHEMA)
_CAPTURED_PLACE = _CALL_SCHEMA.split(", ").index("Tensor[]? score_mod_arrays=None")


def call_of_kind(kind: int, arguments: Sequence[Any]) -> Call:
    """The reverse of `arguments_of`."""
    return (_paged_call_of if kind == PAGED else _call_of)(arguments)


def _check_meta(arguments: Iterable[tuple[str, object]]) -> None:
    """One meta tensor sends a call to its fake kernel, whose results are like the first argument.

    Integers may stay on the CPU, where a FLOP counter can read them.
    """
    (first, model), *others = [(name, x) for name, x in arguments if isinstance(x, Tensor)]
    for name, tensor in others:
        may_stay = tensor.is_cpu and not (tensor.is_floating_point() and tensor.dim() > 0)
        if tensor.is_meta != model.is_meta and not may_stay:
            text = f" is on {tensor.device}, but ", first, f" is on {model.device}"
            raise refusal(ValueError, name, *text)


def _fake_results(call: Call, saves: bool) -> tuple[Tensor, ...]:
    """Checks only what decides the results' shapes. The kernel's own checks follow when it runs."""
    _check_meta(inputs.named_tensors(call))
    is_packed = call.kind == PACKED
    for name, tensor, rank in [
        ("q", call.q, 3 if is_packed or call.cu_seqlens is not None else 4),
        ("v_cache" if call.kind == PAGED else "v", call.v, 3 if is_packed else 4),
    ]:
        if tensor.dim() != rank:
            text = f" must have {rank} axes, but its shape is {tuple(tensor.shape)}"
            raise refusal(ValueError, name, text)
    *batch, seq_q, heads, _ = call.q.shape
    dtype = result_dtype_of(call.q) if call.out is None else call.out.dtype
    out = call.q.new_empty((*batch, seq_q, heads, call.v.shape[-1]), dtype=dtype)
    lse = call.q.new_empty((*batch, heads, seq_q), dtype=torch.float32)
    saved = [call.q.new_empty(saved_words(call.q, call.v), dtype=torch.int32)] if saves else []
    maxima = [torch.empty_like(lse)] if call.return_max_scores else []
    return out, lse, *saved, *maxima


def _autocast_attention(name: str, device_type: str, key: Any, *arguments: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        cast = inputs.autocast(arguments[:3], device_type)
        return getattr(torch.ops.tileattn, name).default(*cast, *arguments[3:])


def _trace_attention(mode: Any, overload: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Has the compiler's partitioner save dropout's seed, which it might otherwise draw again.

    Every graph with a backward is traced through here, whatever recorded it first. Marking the draw
    for recomputation would not do: on a GPU it would then get a generator of its own, which neither
    `torch.manual_seed` nor a checkpoint around the compiled function resets.
    """
    results = mode.__torch_dispatch__(overload, types, arguments, keywords)
    seed = _call_of(arguments).seed
    if seed is not None and isinstance(draw := mode.tracer.unwrap_proxy(seed), torch.fx.Proxy):
        draw.node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
        if torch._functorch.config.activation_memory_budget == 0:  # that ignores all marks
            mode.tracer.unwrap_proxy(results[0]).node.meta["memory_budget"] = _SMALLEST_BUDGET
    return results


def _save_attention(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    derivatives.save_attention(ctx, _call_of(inputs), *output)


def _save_with_max_scores(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(output[-1])
    _save_attention(ctx, inputs, output[:-1])


def _differentiate_attention(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: object
) -> Any:
    needs = ctx.needs_input_grad
    wanted = (needs[_CAPTURED_PLACE] if len(needs) > _CAPTURED_PLACE else None) or ()
    found = derivatives.attention_gradients(ctx, d_out, d_lse, backward_by_operator, wanted)
    gradients: list[Any] = [[None] * len(x) if isinstance(x, list) else None for x in needs]
    gradients[:DIFFERENTIABLE_COUNT] = found[:DIFFERENTIABLE_COUNT]
    if wanted:
        gradients[_CAPTURED_PLACE] = list(found[DIFFERENTIABLE_COUNT:])
    return tuple(gradients)


def backward_by_operator(
    call: Call,
    results: Results,
    wants_d_bias: bool,
    wants_d_sinks: bool,
    wants_d_captured: Sequence[bool],
) -> Gradients:
    backward = torch.ops.tileattn.attention_backward.default
    places = [place for place, is_wanted in enumerate(wants_d_captured) if is_wanted]
    arguments = (*results, wants_d_bias, wants_d_sinks, *arguments_of(call))
    d_q, d_k, d_v, *rest = backward(*arguments, wanted_captured=places or None)
    d_bias, d_sinks, *d_captured = [
        rest.pop(0) if is_wanted else None
        for is_wanted in (wants_d_bias, wants_d_sinks, *wants_d_captured)
    ]
    return Gradients(d_q, d_k, d_v, d_bias, d_sinks, d_captured)


def _attention_backward(
    *arguments: Any, wanted_captured: Sequence[int] | None = None
) -> list[Tensor]:
    results, wanted, call = Results(*arguments[:5]), arguments[5:7], _call_of(arguments[7:])
    places = wanted_captured or ()
    captured = call.score_mod.arrays if places else ()
    wants_d_captured = [place in places for place in range(len(captured))]
    *leading, d_captured = Gradients(
        *kernels.backward(FRAMEWORK, call, results, wanted[0], wanted[1], wants_d_captured)
    )
    gradients = [gradient for gradient in leading if gradient is not None]
    for place in places:
        gradient = d_captured[place]
        if gradient is None:  # the result does not depend on that tensor
            gradient = call.q.new_zeros(captured[place].shape, dtype=torch.float32)
        gradients.append(gradient)
    return gradients


def _fake_attention_backward(
    *arguments: Any, wanted_captured: Sequence[int] | None = None
) -> list[Tensor]:
    (wants_d_bias, wants_d_sinks), call = arguments[5:7], _call_of(arguments[7:])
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
    ] + [
        q.new_empty(call.score_mod.arrays[place].shape, dtype=torch.float32)
        for place in wanted_captured or ()
    ]


def _classify_of(arguments: Sequence[Any]) -> Classify:
    return Classify._make([*arguments[:6], _trace_of(*arguments[6:])])


def _fake_classify(*arguments: Any) -> tuple[Tensor, ...]:
    request = _classify_of(arguments)
    _check_meta([("like", request.like), *((CAPTURED["mask_mod"], x) for x in arguments[-1] or ())])
    return tuple(FRAMEWORK.empty_booleans(request.like, request.table_shape()) for _ in range(2))


def _fake_append(*arguments: Any) -> None:
    _check_meta(zip(Append._fields, _append_of(arguments), strict=True))


def _fake_rope(x: Tensor, *others: Any) -> Tensor:
    _check_meta(zip(Rope._fields, (x, *others), strict=True))
    return x.new_empty(x.shape)


def _fake_merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    named = {"outs": outs, "lses": lses}
    _check_meta((f"{name}[{i}]", x) for name in named for i, x in enumerate(named[name]))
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


def _define_forward(
    name: str, *, max_scores: bool, is_paged: bool = False, saves: bool = False
) -> None:
    """It returns the output, the LSE, what it `saves` for the backward, and the `max_scores`."""
    schema, read = (_PAGED_SCHEMA, _paged_call_of) if is_paged else (_CALL_SCHEMA, _call_of)

    def call_of(arguments: Sequence[Any]) -> Call:
        call = read(arguments)
        return call._replace(return_max_scores=True) if max_scores else call

    def forward(*arguments: Any) -> Any:
        call = call_of(arguments)
        return forward_and_save(call) if saves else kernels.forward(FRAMEWORK, call)

    name += WITH_MAX_SCORES if max_scores else ""
    define(
        name,
        f"({schema}) -> ({', '.join(['Tensor'] * (2 + saves + max_scores))})",
        forward,
        lambda *arguments: _fake_results(call_of(arguments), saves),
    )
    flops.register(name, read, is_backward=False)
    if is_paged:
        return
    save = _save_with_max_scores if max_scores else _save_attention
    torch.library.register_autograd(
        f"tileattn::{name}", _differentiate_attention, setup_context=save, lib=_LIBRARY
    )
    for device_type, key in [("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")]:
        dispatch_key = getattr(torch._C.DispatchKey, key)
        cast = functools.partial(_autocast_attention, name, device_type, dispatch_key)
        _LIBRARY.impl(name, cast, key)
    if hasattr(torch.library, "register_torch_dispatch"):  # from torch 2.5
        torch.library.register_torch_dispatch(
            f"tileattn::{name}", ProxyTorchDispatchMode, _trace_attention, lib=_LIBRARY
        )


def _register() -> None:
    for max_scores in (False, True):
        _define_forward("attention", max_scores=max_scores)
        _define_forward("attention_for_training", max_scores=max_scores, saves=True)
        _define_forward("attention_paged", max_scores=max_scores, is_paged=True)
    define(
        "attention_backward",  # returns d_q, d_k, d_v and whichever of the others is wanted
        "(Tensor out, Tensor lse, Tensor? saved, Tensor d_out, Tensor? d_lse, bool wants_d_bias, "
        f"bool wants_d_sinks, {_CALL_SCHEMA}, *, int[]? wanted_captured=None) -> Tensor[]",
        _attention_backward,
        _fake_attention_backward,
    )
    flops.register("attention_backward", lambda x: _call_of(x[7:]), is_backward=True)
    define(
        "classify_blocks",  # returns the tables `keep` and `full`
        "(Tensor like, SymInt batch, SymInt heads, SymInt seq_q, SymInt seq_k, SymInt q_offset, "
        "str mask_mod, SymInt[]? integers, float[]? reals, Tensor[]? arrays) -> (Tensor, Tensor)",
        lambda *arguments: kernels.classify(FRAMEWORK, _classify_of(arguments)),
        _fake_classify,
    )
    define(
        "append_kv",
        "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor? rotary_cos, "
        "Tensor? rotary_sin, bool rotary_interleaved, Tensor? seqlens_k, Tensor? page_table, "
        "Tensor? cu_seqlens, bool check, Tensor? slots=None, Tensor? k_scales=None, "
        "float? k_scale=None, Tensor? v_scales=None, float? v_scale=None) -> ()",
        lambda *arguments: kernels.append_kv(FRAMEWORK, _append_of(arguments)),
        _fake_append,
    )
    define(
        "apply_rope",
        "(Tensor x, Tensor cos, Tensor sin, Tensor positions, bool interleaved) -> Tensor",
        lambda *arguments: kernels.apply_rope(FRAMEWORK, Rope(*arguments)),
        _fake_rope,
    )
    define(
        "merge",
        "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
        lambda *arguments: kernels.merge(FRAMEWORK, Merge(*arguments)),
        _fake_merge,
    )
    torch.library.register_autograd(
        "tileattn::merge", _differentiate_merge, setup_context=_save_merge, lib=_LIBRARY
    )


_register()
