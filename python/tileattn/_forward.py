"""The forward kernels on any arrays, below autograd. A call with dropout has its seed by now."""

from __future__ import annotations

from typing import Any

from tileattn import _core
from tileattn._call import Call
from tileattn._frameworks.base import Array, Framework
from tileattn._staging import StagedCall


def forward(framework: Framework[Any], call: Call) -> Any:
    result = None if framework.exchange is None else framework.exchange.attention(call)
    return staged_forward(framework, call) if result is None else result


def staged_forward(framework: Framework[Array], call: Call) -> Array | tuple[Array, Array]:
    staged = StagedCall(framework, call)
    q, out, out_view = call.q, call.out, staged.call.out
    *batch, seq_q, heads, _ = q.shape
    if out is not None and staged.is_usable(out, out_view):
        target = out
    else:
        target = framework.empty(q, (*batch, seq_q, heads, staged.arrays["v"].shape[-1]))
        out_view = framework.view("out", target)
    lse = framework.empty(q, (*batch, heads, seq_q), fp32=True) if call.return_lse else None
    floats = staged.plan.workspace_floats
    workspace = framework.empty(q, (floats,), fp32=True) if floats else None

    _core.attention(
        staged.call,
        out_view,
        None if lse is None else framework.view("lse", lse),
        None if workspace is None else framework.view("workspace", workspace),
        framework.current_stream(q),
    )

    if out is None:
        out = staged.unpadded(target, call.v.shape[-1])
    elif out is target:
        framework.note_write(out)
    else:
        framework.copy_unpadded(out, target)
    result: Array = out
    return result if lse is None else (result, lse)
