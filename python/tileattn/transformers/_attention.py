"""Attention with the arguments that a transformers model gives it: (batch, heads, seq, dim)."""

from __future__ import annotations

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tileattn._ops.attention import attention, attention_paged, attention_varlen
from tileattn.transformers import _calls, _documents, _indices, _invariance
from tileattn.transformers._layouts import with_packing
from tileattn.transformers._masks import Mask

# Those that eager functions name. The mask holds the window too.
_KNOWN_KEYWORDS = {"scaling", "dropout", "softcap", "position_bias", "sinks", "sliding_window"}
# For each class of module: the keywords that change its attention in a way unknown here.
_UNKNOWN_KEYWORDS: dict[type, tuple[str, ...]] = {}

# Offsets and options for `attention_varlen`, or None and options for `attention`.
_Masking = tuple[tuple[Tensor, Tensor] | None, dict[str, Any]]


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    bias, indices = keywords.get("position_bias"), keywords.get("indices")
    may_pack = bias is None and indices is None
    offsets, options = _masking(module, attention_mask, q, k, keywords, may_pack)
    options |= _options_of(module, keywords)
    must_align = options["batch_invariant"] and may_pack and offsets is None
    if must_align and isinstance(attention_mask, Mask) and attention_mask.edited() is None:
        k, v, options = _invariance.aligned(attention_mask.described, k, v, options)
    if bias is not None:
        options["bias"] = options["bias"] + bias if "bias" in options else bias
    if indices is not None and _indices.gathers(indices, q, k, v, options):
        options["key_indices"] = _indices.as_key_indices(indices, k.shape[1])
    elif indices is not None:
        _narrow(options, _indices.as_mask(indices, k.shape[1]))

    sinks = keywords.get("sinks")
    if sinks is not None:
        options["return_lse"] = True
    result = (
        attention(q, k, v, **options) if offsets is None else _packed(q, k, v, offsets, options)
    )
    if sinks is None:
        return result, None
    return _with_sinks(result[0], result[1], sinks), None


def attend_in_continuous_batch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **keywords: Any
) -> tuple[Tensor, None]:
    cache = keywords.get("cache")
    if cache is None:
        raise ValueError(
            "'paged|tileattn' needs the cache of continuous batching; "
            "for any other call use attn_implementation='tileattn'"
        )
    _refuse(module, keywords, ("position_bias", "indices", "sinks"), " in continuous batching")
    k, v = cache.update(
        key, value, module.layer_idx, keywords["read_index"], keywords["write_index"]
    )
    width = cache.sliding_windows[module.layer_idx]  # 1 stands for none
    offsets_k = keywords["cu_seq_lens_k"]
    if isinstance(offsets_k, dict):
        offsets_k = offsets_k["full_attention" if width == 1 else "sliding_attention"]
    q, offsets_q = query[0].transpose(0, 1), keywords["cu_seq_lens_q"]
    options = _options_of(module, keywords)
    options["causal"] = True
    if width > 1:
        options["window"] = (width - 1, None)
    if width == 1 or not options["batch_invariant"]:
        return attention_varlen(q, k, v, offsets_q, offsets_k, **options)[None], None
    if keywords.get("position_ids") is None:
        raise ValueError(
            f"{type(module).__name__} hands on no position_ids, which batch_invariant needs to "
            "place the keys of a sliding window in continuous batching; use generate"
        )
    del options["dropout"], options["deterministic"]
    most_keys = min(len(k), width + len(q))
    options |= _invariance.aligned_pages(
        offsets_q, offsets_k, keywords["position_ids"][0], most_keys
    )
    k, v = (each.contiguous()[:, None] for each in (k, v))
    return attention_paged(q, k, v, **options)[None], None


def _packed(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor], options: dict[str, Any]
) -> Any:
    """`attention_varlen` with the shapes of `attention`."""
    batch, seq, heads, _ = q.shape
    rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    starts = offsets[0].to(q.device), offsets[1].to(q.device)  # a tower's may be on the CPU
    result = attention_varlen(*rows, *starts, max_seqlen_q=seq, max_seqlen_k=k.shape[1], **options)
    if "return_lse" not in options:
        return result.view(batch, seq, heads, v.shape[3])
    out, lse = result
    return out.view(batch, seq, heads, v.shape[3]), lse.view(heads, batch, seq).transpose(0, 1)


def _masking(
    module: torch.nn.Module,
    mask: Mask | Tensor | None,
    q: Tensor,
    k: Tensor,
    keywords: dict[str, Any],
    may_pack: bool,
) -> _Masking:
    if isinstance(mask, Mask):
        edited = mask.edited()
        if edited is None:
            return _described_masking(mask, q, k, keywords, may_pack)
        mask = edited

    options: dict[str, Any] = {}
    offsets = _documents.offsets_in(keywords)
    causal = keywords.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    if mask is not None:
        options = {"mask" if mask.dtype == torch.bool else "bias": mask}
        # A model that has dropped queries or added keys has left its offsets behind.
        offsets = offsets if q.shape[1] == k.shape[1] else None
    else:  # the layer then says what it sees
        options["causal"] = causal
        if width := keywords.get("sliding_window"):
            options["window"] = (width - 1, width - 1)
    if offsets is None and (call := _calls.current()) is not None:
        call.check(mask, q, k, causal)
    return _by_offsets(offsets, options, q, k, may_pack and mask is None)


def _described_masking(
    mask: Mask, q: Tensor, k: Tensor, keywords: dict[str, Any], may_pack: bool
) -> _Masking:
    layout = mask.described
    if not mask.knows_packing and (offsets := _documents.offsets_in(keywords)) is not None:
        # Under a mask that hides nothing, queries and keys may be packed differently.
        if not layout.options and not layout.is_packed:
            return _by_offsets(offsets, {}, q, k, may_pack)
        layout = with_packing(layout, _documents.Packing(offsets, None))
    offsets, options = layout.offsets, dict(layout.options)
    if (offsets or options) and (q.shape[1] != layout.q_length or k.shape[1] != layout.kv_length):
        # A model may have left its mask alone because it is no tensor.
        raise ValueError(
            f"the model's mask has shape {tuple(mask.shape)}, but it attends with {q.shape[1]} "
            f"queries to {k.shape[1]} keys; use attn_implementation='eager'"
        )
    if offsets is not None and not may_pack:
        offsets, options = None, layout.with_whole_mask(options)
    if mask.device != layout.device:
        offsets, options = tree_map_only(Tensor, lambda x: x.to(mask.device), (offsets, options))
    return offsets, options


def _by_offsets(
    offsets: tuple[Tensor, Tensor] | None,
    options: dict[str, Any],
    q: Tensor,
    k: Tensor,
    may_pack: bool,
) -> _Masking:
    if offsets is None or may_pack:
        return offsets, options
    of_queries = _documents.from_offsets(offsets[0], *q.shape[:2])
    of_keys = _documents.from_offsets(offsets[1], *k.shape[:2])
    _narrow(options, of_queries[:, None, :, None] == of_keys[:, None, None, :])
    return None, options


def _narrow(options: dict[str, Any], mask: Tensor) -> None:
    options["mask"] = options["mask"] & mask if "mask" in options else mask


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Each query has a sink of its own, (batch, heads, seq_q, 1), which takes a share of it."""
    if sinks.ndim != 4 or sinks.shape[3] != 1:
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}, but tileattn takes (batch, heads, seq_q, 1); "
            "use attn_implementation='eager'"
        )
    return (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)


def _options_of(module: torch.nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    _refuse(module, keywords, _unknown_keywords(type(module)))
    if keywords.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn(
            "tileattn never forms the attention weights; "
            "for output_attentions use attn_implementation='eager'",
            stacklevel=2,
        )
    dropout = keywords.get("dropout")
    return {
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap") or None,
        "sinks": keywords.get("s_aux"),
        "dropout": dropout if dropout and getattr(module, "training", True) else 0.0,
        "deterministic": keywords.get("deterministic") or None,
        "batch_invariant": _invariance.is_on,
    }


def _refuse(
    module: torch.nn.Module, keywords: dict[str, Any], names: tuple[str, ...], where: str = ""
) -> None:
    for name in names:
        if keywords.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} attends with {name!r}, which tileattn does not "
                f"take{where}; use attn_implementation='eager'"
            )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unknown_keywords(kind: type) -> tuple[str, ...]:
    """A keyword that no eager function of the model names, such as `use_cache`, changes nothing."""
    if kind not in _UNKNOWN_KEYWORDS:
        # Like `indices`, this one is passed in place of the mask that eager attention would get.
        names = {"block_indices"}
        for base in kind.__mro__:
            for name, function in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
                if "eager" in name and "attention" in name and inspect.isfunction(function):
                    names.update(list(inspect.signature(function).parameters)[5:])
        _UNKNOWN_KEYWORDS[kind] = tuple(sorted(names - _KNOWN_KEYWORDS))
    return _UNKNOWN_KEYWORDS[kind]
