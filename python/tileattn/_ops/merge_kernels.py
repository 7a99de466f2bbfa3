"""The merge kernels on any arrays, below autograd."""

from __future__ import annotations

from collections.abc import Sequence

from tileattn import _core
from tileattn._arrays.base import Array, Framework
from tileattn._ops.arguments import wrong_type

_DTYPES = {"outs": ("float16", "bfloat16", "float32"), "lses": ("float32",)}


def merge_parts(
    framework: Framework[Array], outs: Sequence[Array], lses: Sequence[Array]
) -> tuple[Array, Array]:
    first = outs[0]
    outs, lses = list(outs), list(lses)
    out_views = _views(framework, "outs", outs)
    lse_views = _views(framework, "lses", lses)
    floats = _core.merge_workspace_floats(out_views, lse_views)

    out = framework.empty(first, first.shape)
    lse = framework.empty(first, lses[0].shape, fp32=True)
    workspace = framework.empty(first, (floats,), fp32=True) if floats else None
    _core.merge(
        out_views,
        lse_views,
        framework.view("out", out),
        framework.view("lse", lse),
        None if workspace is None else framework.view("workspace", workspace),
        framework.current_stream(first),
    )
    return out, lse


def _views(framework: Framework[Array], name: str, parts: list[Array]) -> list[_core.View]:
    """A part that no view describes is replaced by a copy, which `parts` then keeps alive."""
    views = []
    for index, part in enumerate(parts):
        label = f"{name}[{index}]"
        if not isinstance(part, framework.array_type):
            raise wrong_type(label, part, f"a {framework.name} like outs[0]")
        if (dtype := framework.dtype_name(part)) not in _DTYPES[name]:
            raise TypeError(
                f"{label} has dtype {dtype}, but it must be {' or '.join(_DTYPES[name])}"
            )
        view = framework.view(label, part)
        if not (view.aligned and framework.is_plain(part)):
            parts[index] = framework.broadcast_copy(part, fp32=False)
            view = framework.view(label, parts[index])
        views.append(view)
    return views
