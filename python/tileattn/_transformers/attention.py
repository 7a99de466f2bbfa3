"""Attention with the arguments that a transformers model gives it: (batch, heads, seq, dim)."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from tileattn._attention import attention, attention_varlen
from tileattn._transformers.masks import Mask, packed_offsets

# Keywords that choose among the keys. Any other unknown one is not about attention.
_SPARSE_KEYWORDS = ("indices", "block_indices")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    *,
    dropout: float = 0.0,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    options = _options_of(keywords)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask = attention_mask
    if isinstance(mask, Tensor):
        if mask.dtype == torch.bool:
            return attention(
                q, k, v, bias=position_bias, mask=mask, dropout=dropout, **options
            ), None
        bias = mask if position_bias is None else mask + position_bias
        return attention(q, k, v, bias=bias, dropout=dropout, **options), None

    if mask is None:
        options |= _reach_of(module, keywords)
    else:
        mask.check_fit(query, key)
        options |= {"causal": mask.causal, "window": mask.window}
    offsets = _packing_of(mask, keywords)
    if offsets is not None:
        if position_bias is not None:
            raise ValueError("tileattn cannot add a position_bias to packed sequences")
        rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        options |= {"max_seqlen_q": q.shape[1], "max_seqlen_k": k.shape[1]}
        out = attention_varlen(*rows, *offsets, dropout=dropout, **options)
        return out.unflatten(0, q.shape[:2]), None

    if mask is not None:
        options |= {"q_offset": mask.q_offset, "key_range": mask.key_range, "mask": mask.key_mask}
    return attention(q, k, v, bias=position_bias, dropout=dropout, **options), None


def attend_in_continuous_batch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **keywords: Any
) -> tuple[Tensor, None]:
    cache = keywords.get("cache")
    if cache is None:
        raise ValueError(
            "'paged|tileattn' needs the cache of continuous batching; "
            "for any other call use attn_implementation='tileattn'"
        )
    k, v = cache.update(
        key, value, module.layer_idx, keywords["read_index"], keywords["write_index"]
    )
    width = cache.sliding_windows[module.layer_idx]  # 1 stands for none
    offsets_k = keywords["cu_seq_lens_k"]
    if isinstance(offsets_k, dict):
        offsets_k = offsets_k["full_attention" if width == 1 else "sliding_attention"]
    out = attention_varlen(
        query[0].transpose(0, 1),
        k,
        v,
        keywords["cu_seq_lens_q"],
        offsets_k,
        causal=True,
        window=None if width == 1 else (width - 1, None),
        **_options_of(keywords),
    )
    return out[None], None


def _options_of(keywords: dict[str, Any]) -> dict[str, Any]:
    for name in _SPARSE_KEYWORDS:
        if keywords.get(name) is not None:
            raise ValueError(
                f"this model chooses its keys through {name!r}, which tileattn does not take; "
                "use attn_implementation='sdpa'"
            )
    if keywords.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn(
            "tileattn never forms the attention weights; "
            "for output_attentions use attn_implementation='eager'",
            stacklevel=2,
        )
    return {
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap") or None,
        "sinks": keywords.get("s_aux"),
        "deterministic": keywords.get("deterministic") or None,
    }


def _reach_of(module: torch.nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    """For a model that makes no mask."""
    causal, width = keywords.get("is_causal"), keywords.get("sliding_window")
    return {
        "causal": bool(getattr(module, "is_causal", True) if causal is None else causal),
        "window": (width - 1, width - 1) if width else None,
    }


def _packing_of(mask: Mask | None, keywords: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    offsets_q, offsets_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if offsets_q is not None and offsets_k is not None:
        if mask is not None and (mask.key_range is not None or mask.key_mask is not None):
            raise ValueError("cu_seq_lens_q is for a batch without padding, but this one has some")
        return offsets_q, offsets_k
    if mask is None:
        return None
    # With a cache, even an empty one, transformers does not look for packing itself.
    positions = keywords.get("position_ids")
    if mask.may_be_packed and positions is not None and not torch.compiler.is_compiling():
        mask.may_be_packed = False
        if positions.ndim == 2 and not _is_capturing(positions) and not positions[:, 1:].all():
            mask.cu_seqlens = packed_offsets(positions[:, 1:].expand(mask.shape[0], -1) == 0)
    return None if mask.cu_seqlens is None else (mask.cu_seqlens, mask.cu_seqlens)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
