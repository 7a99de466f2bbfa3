"""Attention on any arrays: those that the kernels cannot address go through a fresh copy."""

from __future__ import annotations

from typing import Any

from tileattn import _core
from tileattn._arguments import type_name
from tileattn._call import Call
from tileattn._frameworks.base import LOGITS, Array, Framework

_GPU_DIM_MULTIPLE = 8


def staged_attention(
    framework: Framework[Array], arguments: tuple[Any, ...]
) -> Array | tuple[Array, Array]:
    call = Call._make(arguments)
    q, v, out = call.q, call.v, call.out
    inputs = {"q": q, "k": call.k, "v": v}
    views: dict[str, Any] = {name: _view(framework, name, array) for name, array in inputs.items()}
    out_view = None
    if out is not None:
        out_view = _view(framework, "out", out)
        framework.check_writable("out", out)
    # `inputs` also holds every copy, so that it outlives its view.
    for name in _operand_names(framework, call):
        inputs[name], views[name] = _operand(framework, name, getattr(call, name), q)
    plan = _core.plan(call._replace(**views, out=out_view))

    for name in "qkv":
        array, view = inputs[name], views[name]
        is_reversed = plan.needs_forward_strides and view.runs_backwards
        if is_reversed or not _is_usable(framework, array, view):
            inputs[name] = framework.padded_copy(array, _width(array, view))
            views[name] = framework.view(name, inputs[name])

    *batch, seq_q, heads, _ = q.shape
    rows = (*batch, seq_q, heads)
    dim_v, width_v = v.shape[-1], inputs["v"].shape[-1]
    if out_view is not None and _is_usable(framework, out, out_view):
        target = out
    else:
        target = framework.empty(q, (*rows, width_v))
        out_view = framework.view("out", target)
    lse = framework.empty(q, (*batch, heads, seq_q), fp32=True) if call.return_lse else None
    floats = plan.workspace_floats
    workspace = framework.empty(q, (floats,), fp32=True) if floats else None

    _core.attention(
        # The default scale was fixed before padding changed the head dim.
        call._replace(**views, out=None, scale=plan.scale),
        out_view,
        None if lse is None else framework.view("lse", lse),
        None if workspace is None else framework.view("workspace", workspace),
        framework.current_stream(q),
    )

    if out is None:
        out = target if width_v == dim_v else framework.empty(q, (*rows, dim_v))
    elif out is target:
        framework.note_write(out)
    if out is not target:
        framework.copy_unpadded(out, target)
    result: Array = out
    return result if lse is None else (result, lse)


def _operand_names(framework: Framework[Array], call: Call) -> list[str]:
    """The arguments beside q, k, v and out that are arrays, or ought to be."""
    names = [name for name in (*LOGITS, "mask", "key_range") if getattr(call, name) is not None]
    if isinstance(call.q_offset, framework.array_type):
        names.append("q_offset")
    if call.packed:
        names += ["cu_seqlens_q", "cu_seqlens_k"]
    return names


def _operand(
    framework: Framework[Array], name: str, array: Array, q: Array
) -> tuple[Array, _core.View]:
    """The array, or a copy that the kernels can read, and its view."""
    _check_type(framework, name, array)
    dtype = framework.dtype_name(array)
    to_fp32 = (
        name in LOGITS and "float" in dtype and dtype not in ("float32", framework.dtype_name(q))
    )
    if to_fp32:
        framework.check_readable(name, array)
    else:
        view = framework.view(name, array)
        if view.aligned and framework.is_plain(array):
            return array, view
    copy = framework.broadcast_copy(array, fp32=to_fp32)
    return copy, framework.view(name, copy)


def _check_type(framework: Framework[Array], name: str, array: Array) -> None:
    if not isinstance(array, framework.array_type):
        raise TypeError(f"{name} is a {type_name(array)}, but it must be a {framework.name} like q")


def _view(framework: Framework[Array], name: str, array: Array) -> _core.View:
    _check_type(framework, name, array)
    return framework.view(name, array)


def _width(array: Array, view: _core.View) -> int:
    """The head dim that the kernel sees."""
    dim = array.shape[-1]
    return dim + -dim % _GPU_DIM_MULTIPLE if view.on_gpu else dim


def _is_usable(framework: Framework[Array], array: Array, view: _core.View) -> bool:
    # An empty array is addressable at any width, but its width must still match the others'.
    return view.addressable and framework.is_plain(array) and _width(array, view) == array.shape[-1]
