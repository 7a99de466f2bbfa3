"""The kernels of a KV cache, on any arrays. A cache is never copied."""

from __future__ import annotations

from typing import Any

from tileattn import _core
from tileattn._call import Append, Call, Paging
from tileattn._frameworks.base import Array, Framework
from tileattn._staging import Stage, operand_names


def attention_paged(
    framework: Framework[Array], call: Call, paging: Paging, batch_invariant: bool
) -> Array | tuple[Array, Array]:
    q, out = call.q, call.out
    stage = Stage(framework, "q", q)
    views: dict[str, Any] = {
        "q": stage.view("q", q),
        "k": _cache_view(framework, stage, "k_cache", call.k),
        "v": _cache_view(framework, stage, "v_cache", call.v),
    }
    if out is not None:
        views["out"] = stage.view("out", out)
        framework.check_writable("out", out)
    for name in operand_names(framework, call):
        views[name] = stage.add_operand(name, getattr(call, name))
    paging = _paging_views(stage, paging, "cu_seqlens_q")
    floats = _core.plan_paged(call._replace(**views), paging, batch_invariant)

    views["q"] = stage.add_rows("q", q, views["q"])
    *batch, seq_q, heads, _ = q.shape
    if out is not None and stage.is_usable(out, views["out"]):
        target = out
    else:
        target = framework.empty(q, (*batch, seq_q, heads, call.v.shape[-1]))
    lse = framework.empty(q, (*batch, heads, seq_q), fp32=True) if call.return_lse else None
    workspace = framework.empty(q, (floats,), fp32=True) if floats else None

    _core.attention_paged(
        call._replace(**views),
        paging,
        batch_invariant,
        framework.view("out", target),
        None if lse is None else framework.view("lse", lse),
        None if workspace is None else framework.view("workspace", workspace),
        framework.current_stream(q),
    )

    if out is target:
        framework.note_write(out)
    elif out is not None:
        framework.copy_unpadded(out, target)
    result: Array = target if out is None else out
    return result if lse is None else (result, lse)


def append_kv(framework: Framework[Any], append: Append, paging: Paging) -> None:
    stage = Stage(framework, "k_cache", append.k_cache)
    views: dict[str, Any] = {}
    for name in ("k_cache", "v_cache"):
        views[name] = _cache_view(framework, stage, name, getattr(append, name))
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


def _cache_view(
    framework: Framework[Array], stage: Stage[Array], name: str, cache: Array
) -> _core.View:
    view = stage.view(name, cache)
    if not framework.is_plain(cache):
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
