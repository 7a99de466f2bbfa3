"""The kernels of a KV cache, on any arrays. A cache is never copied."""

from __future__ import annotations

from typing import Any

from tileattn import _core
from tileattn._arrays.base import Array, Framework
from tileattn._ops.call import Append, Call, Paging
from tileattn._ops.forward import launch_forward
from tileattn._ops.staging import Stage


def attention_paged(
    framework: Framework[Array], call: Call, paging: Paging, batch_invariant: bool
) -> Array | tuple[Array, Array]:
    stage = Stage(framework, "q", call.q)
    views: dict[str, Any] = {
        "q": stage.view("q", call.q),
        "k": _cache_view(stage, "k_cache", call.k),
        "v": _cache_view(stage, "v_cache", call.v),
        **stage.add_optional_arguments(call),
    }
    paging = _paging_views(stage, paging, "cu_seqlens_q")
    staged_call = call._replace(**views)
    floats = _core.plan_paged(staged_call, paging, batch_invariant)

    q_view = stage.add_rows("q", call.q, staged_call.q)
    if q_view is not staged_call.q:
        staged_call = staged_call._replace(q=q_view)
    kernel = _core.attention_paged
    return launch_forward(stage, call, floats, kernel, staged_call, paging, batch_invariant)


def append_kv(framework: Framework[Any], append: Append, paging: Paging) -> None:
    stage = Stage(framework, "k_cache", append.k_cache)
    views: dict[str, Any] = {}
    for name in ("k_cache", "v_cache"):
        views[name] = _cache_view(stage, name, getattr(append, name))
        framework.check_writable(name, getattr(append, name))
    for name in ("k", "v"):
        tokens = getattr(append, name)
        views[name] = stage.view(name, tokens)
        # Tokens of another rank or width are left as they are, to be refused as such.
        fits = tokens.shape[-1:] == getattr(append, f"{name}_cache").shape[-1:]
        if tokens.shape and fits and views[f"{name}_cache"].addressable:
            views[name] = stage.add_rows(name, tokens, views[name])
    for name in ("rotary_cos", "rotary_sin"):
        if getattr(append, name) is not None:
            views[name] = stage.add_operand(name, getattr(append, name))

    paging = _paging_views(stage, paging, "cu_seqlens")
    _core.append_kv(append._replace(**views), paging, framework.current_stream(append.k_cache))
    framework.note_write(append.k_cache)
    framework.note_write(append.v_cache)


def _cache_view(stage: Stage[Array], name: str, cache: Array) -> _core.View:
    view = stage.view(name, cache)
    if not stage.framework.is_plain(cache):
        raise ValueError(
            f"{name} is byte-swapped, unaligned or lazily negated, "
            "but a cache is never copied and must be usable in place"
        )
    return view


def _paging_views(stage: Stage[Any], paging: Paging, offsets_name: str) -> Paging:
    def optional(name: str, array: Any) -> _core.View | None:
        return None if array is None else stage.add_operand(name, array)

    return Paging(
        stage.add_operand("seqlens_k", paging.seqlens_k),
        optional("page_table", paging.page_table),
        optional(offsets_name, paging.cu_seqlens),
        paging.check,
    )
