"""The forward kernels on any arrays, below autograd. A call with dropout has its seed by now."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tileattn import _core
from tileattn._arrays.base import Array, Framework
from tileattn._ops.call import Call
from tileattn._ops.staging import Stage, StagedCall


def forward(framework: Framework[Any], call: Call) -> Any:
    result = None if framework.exchange is None else framework.exchange.attention(call)
    return staged_forward(framework, call) if result is None else result


def staged_forward(framework: Framework[Any], call: Call) -> Any:
    staged = StagedCall(framework, call)
    floats = staged.plan.workspace_floats
    if not call.saves:
        return launch_forward(staged, call, floats, _core.attention, staged.call, None)
    saved = framework.empty(call.q, (staged.plan.saved_floats,), fp32=True)
    view = framework.view("saved", saved)
    return (*launch_forward(staged, call, floats, _core.attention, staged.call, view), saved)


def launch_forward(
    stage: Stage[Array],
    call: Call,
    workspace_floats: int,
    kernel: Callable[..., None],
    staged_call: Call,
    *kernel_arguments: object,
) -> Array | tuple[Array, Array]:
    """Gives a dense or paged kernel its outputs, and returns them as `call` asks for them."""
    framework, q, out, out_view = stage.framework, call.q, call.out, staged_call.out
    *batch, seq_q, heads, _ = q.shape
    if out is not None and stage.is_usable(out, out_view):
        target = out
    else:
        width = stage.arrays.get("v", call.v).shape[-1]  # a cache is not staged, and so not padded
        target = framework.empty(q, (*batch, seq_q, heads, width))
        out_view = framework.view("out", target)
    lse = framework.empty(q, (*batch, heads, seq_q), fp32=True) if call.return_lse else None

    kernel(
        staged_call,
        *kernel_arguments,
        out_view,
        None if lse is None else framework.view("lse", lse),
        stage.add_workspace(workspace_floats) if workspace_floats else None,
        framework.current_stream(q),
    )

    if out is None:
        out = stage.unpadded(target, call.v.shape[-1])
    elif out is target:
        framework.note_write(out)
    else:
        framework.copy_unpadded(out, target)
    result: Array = out
    return result if lse is None else (result, lse)
