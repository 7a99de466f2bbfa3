"""The kernels on any arrays, below autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tileattn import _core
from tileattn._arguments import as_probability, wrong_type
from tileattn._arrays.base import Array, Framework
from tileattn._ops.call import Append, Call, Classify, Gradients, Merge, Results, Rope, requested
from tileattn._ops.functions import with_traces
from tileattn._ops.staging import Stage, StagedCall

_MERGED_DTYPES = {"outs": ("float16", "bfloat16", "float32"), "lses": ("float32",)}


def attention(framework: Framework[Any], call: Call) -> Any:
    return forward(framework, with_seed(framework, with_traces(call)))


def with_seed(framework: Framework[Any], call: Call) -> Call:
    """The call with its dropout checked, and with a seed if it needs one."""
    dropout = as_probability("dropout", call.dropout)
    if dropout != 0 and call.seed is None:
        return call._replace(dropout=dropout, seed=framework.draw_seed(call.q))
    return call if type(call.dropout) is float else call._replace(dropout=dropout)


def forward(framework: Framework[Any], call: Call, saves: bool = False) -> Any:
    """If it `saves`, it returns the output, the log-sum-exp and what the backward needs.
    The largest scores come last."""
    exchange = framework.exchange
    result = None if exchange is None else _core.attention_of_tensors(exchange, call, saves)
    return staged_forward(framework, call, saves) if result is None else result


def staged_forward(framework: Framework[Any], call: Call, saves: bool) -> Any:
    staged, q, out = StagedCall(framework, call, saves), call.q, call.out
    *batch, seq_q, heads, _ = q.shape
    if out is not None and staged.is_usable(out, staged.call.out):
        target, target_view = out, staged.call.out
    else:
        shape = (*batch, seq_q, heads, staged.arrays["v"].shape[-1])
        target = framework.empty(q if out is None else out, shape)
        target_view = framework.view("out", target)
    rows = (*batch, heads, seq_q)
    floats = staged.requirements.workspace_floats
    _core.attention(
        staged.call,
        staged.add_floats("saved", staged.requirements.saved_floats) if saves else None,
        target_view,
        staged.add_floats("lse", *rows) if call.return_lse or saves else None,
        staged.add_floats("max_scores", *rows) if call.return_max_scores else None,
        staged.add_floats("workspace", floats) if floats else None,
        framework.current_stream(q),
    )

    if out is None:
        out = staged.unpadded(target, call.v.shape[-1])
    elif out is target:
        framework.note_write(out)
    else:
        framework.copy_unpadded(out, target)
    maxima = [staged.arrays["max_scores"]] if call.return_max_scores else []
    if saves:
        return out, staged.arrays["lse"], staged.arrays["saved"], *maxima
    return requested(out, staged.arrays.get("lse"), call.return_lse, maxima)


def backward(
    framework: Framework[Any],
    call: Call,
    results: Results,
    wants_d_bias: bool,
    wants_d_sinks: bool,
    wants_d_captured: Sequence[bool] = (),
) -> tuple[Any, ...]:
    """The first fields of `Gradients`. The results may be a merge's, of this call and others."""
    if call.deterministic is None and framework.wants_determinism():
        call = call._replace(deterministic=True)
    request = (call, results, wants_d_bias, wants_d_sinks)
    exchange = None if any(wants_d_captured) else framework.exchange
    gradients = None if exchange is None else _core.backward_of_tensors(exchange, *request)
    return (
        staged_backward(framework, *request, wants_d_captured) if gradients is None else gradients
    )


def staged_backward(
    framework: Framework[Any],
    call: Call,
    results: Results,
    wants_d_bias: bool,
    wants_d_sinks: bool,
    wants_d_captured: Sequence[bool] = (),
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
    read = staged.requirements.captured if wants_d_captured else []
    d_captured = [
        framework.empty(call.q, call.score_mod.arrays[place].shape, fp32=True)
        if is_wanted and place in read
        else None
        for place, is_wanted in enumerate(wants_d_captured)
    ]

    def view_of(name: str, gradient: Any) -> _core.View | None:
        return None if gradient is None else framework.view(name, gradient)

    gradient_views = (
        *map(view_of, Gradients._fields, (d_q, d_k, d_v, d_bias, d_sinks)),
        [view_of("d_captured", d_captured[place]) for place in read],
    )
    floats = _core.backward_workspace_floats(staged.call, result_views, gradient_views)
    _core.backward(
        staged.call,
        result_views,
        gradient_views,
        staged.add_floats("workspace", floats) if floats else None,
        framework.current_stream(call.q),
    )

    dim, dim_v = call.q.shape[-1], call.v.shape[-1]
    d_q, d_k = staged.unpadded(d_q, dim), staged.unpadded(d_k, dim)
    return Gradients(d_q, d_k, staged.unpadded(d_v, dim_v), d_bias, d_sinks, d_captured or None)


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


def classify(framework: Framework[Array], request: Classify) -> tuple[Array, Array]:
    """The tables `keep` and `full` of a BlockMask."""
    like, _, _, seq_q, seq_k, q_offset, mask_mod = request
    framework.check_readable("like", like)
    keep, full = (framework.empty_booleans(like, request.table_shape()) for _ in range(2))
    rest = seq_q, seq_k, q_offset, framework.current_stream(like)
    exchange = framework.exchange
    if exchange is None or not _core.classify_blocks(exchange, mask_mod, keep, full, *rest):
        stage = Stage(framework, "like", like)
        tables = stage.view("keep", keep), stage.view("full", full)
        _core.classify_blocks(None, stage.add_trace("mask_mod", mask_mod), *tables, *rest)
    return keep, full


def append_kv(framework: Framework[Any], append: Append) -> None:
    stage = Stage(framework, "k_cache", append.k_cache)
    views: dict[str, Any] = {}
    names = "k" if append.v is None else "kv"
    caches = [f"{name}_cache" for name in names]
    for name in caches:
        views[name] = stage.cache_view(name, getattr(append, name))
        framework.check_writable(name, getattr(append, name))
    for name in names:
        tokens = getattr(append, name)
        views[name] = stage.view(name, tokens)
        # Tokens of another rank or width are left as they are, to be refused as such.
        fits = tokens.shape[-1:] == getattr(append, f"{name}_cache").shape[-1:]
        if tokens.shape and fits and views[f"{name}_cache"].addressable:
            views[name] = stage.add_rows(name, tokens, views[name])
    for name in ("rotary_cos", "rotary_sin", "seqlens_k", "page_table", "cu_seqlens", "slots"):
        if getattr(append, name) is not None:
            views[name] = stage.add_operand(name, getattr(append, name))
    for name in ("k_scale", "v_scale"):
        if isinstance(getattr(append, name), framework.array_type):
            views[name] = stage.add_operand(name, getattr(append, name))

    _core.append_kv(append._replace(**views), framework.current_stream(append.k_cache))
    for name in caches:
        framework.note_write(getattr(append, name))


def apply_rope(framework: Framework[Array], rope: Rope) -> Array:
    x, stage = rope.x, Stage(framework, "x", rope.x)
    view = stage.view("x", x)
    out = framework.empty(x, x.shape)
    out_view = framework.view("out", out)
    if x.shape and out_view.addressable:  # any other head dim is left to be refused
        view = stage.add_rows("x", x, view)
    cos, sin, positions = (
        stage.add_operand(name, getattr(rope, name)) for name in Rope._fields[1:4]
    )
    _core.apply_rope(
        view, cos, sin, positions, rope.interleaved, out_view, framework.current_stream(x)
    )
    return out


def merge(framework: Framework[Array], parts: Merge) -> tuple[Array, Array]:
    outs, lses = list(parts.outs), list(parts.lses)
    first = outs[0]
    out_views, lse_views = (
        _part_views(framework, "outs", outs),
        _part_views(framework, "lses", lses),
    )
    floats = _core.merge_workspace_floats(out_views, lse_views)

    stage = Stage(framework, "outs[0]", first)
    out = framework.empty(first, first.shape)
    _core.merge(
        out_views,
        lse_views,
        framework.view("out", out),
        stage.add_floats("lse", *lses[0].shape),
        stage.add_floats("workspace", floats) if floats else None,
        framework.current_stream(first),
    )
    return out, stage.arrays["lse"]


def _part_views(framework: Framework[Array], name: str, parts: list[Array]) -> list[_core.View]:
    """A part that no view describes is replaced by a copy, which `parts` then keeps alive."""
    views = []
    for index, part in enumerate(parts):
        label = f"{name}[{index}]"
        if not isinstance(part, framework.array_type):
            raise wrong_type(label, part, f"a {framework.name} like outs[0]")
        if (dtype := framework.dtype_name(part)) not in _MERGED_DTYPES[name]:
            raise TypeError(
                f"{label} has dtype {dtype}, but it must be {' or '.join(_MERGED_DTYPES[name])}"
            )
        view = framework.view(label, part)
        if not (view.aligned and framework.is_plain(part)):
            parts[index] = framework.broadcast_copy(part, fp32=False)
            view = framework.view(label, parts[index])
        views.append(view)
    return views
