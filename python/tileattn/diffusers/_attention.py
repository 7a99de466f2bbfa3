"""The function that diffusers' dispatcher calls. It passes only the arguments that are named."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn._ops.attention import attention
from tileattn._ops.torch.inputs import check_tensor
from tileattn.distributed import ring_attention, ulysses_attention


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """As the native back end, on (batch, seq, heads, dim). GQA needs no `enable_gqa`."""
    if key.shape[0] == 1 and query.shape[0] != 1:  # PyTorch's attention broadcasts the batch
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    sharding = None if _parallel_config is None else _parallel_config.context_parallel_config
    function: Callable[..., Any]
    options: dict[str, Any]
    if sharding is None:
        function, options = attention, _mask_options(attn_mask, query, key)
        # PyTorch aligns a causal mask top-left.
        options.update(causal=is_causal, q_offset=0 if is_causal else None, dropout=dropout_p)
    else:
        _check_shardable(sharding, attn_mask, dropout_p, is_causal)
        is_ring = sharding.ring_degree > 1
        function = ring_attention if is_ring else ulysses_attention
        mesh = sharding._ring_mesh if is_ring else sharding._ulysses_mesh
        options = {"layout": "contiguous", "group": mesh.get_group()}
    results: Any = function(query, key, value, scale=scale, return_lse=return_lse, **options)
    return (results[0], results[1].transpose(1, 2)) if return_lse else results


def _mask_options(mask: Tensor | None, query: Tensor, key: Tensor) -> dict[str, Any]:
    if mask is None:
        return {}
    check_tensor("attn_mask", mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask is {mask.dtype}, but it must hold booleans or floats")
    # The native back end takes this shape for padding, even if it is (seq_q, seq_k) too.
    if mask.dim() == 2 and mask.shape[0] == query.shape[0] and mask.shape[1] == key.shape[1]:
        mask = mask[:, None, None]
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _check_shardable(sharding: Any, mask: Tensor | None, dropout_p: float, is_causal: bool) -> None:
    obstacles = {
        "attn_mask": mask is not None,
        "dropout_p": dropout_p != 0,
        "is_causal": is_causal,  # a model may join shards of text and of image, in no known order
        "ring_anything": sharding.ring_anything,
        "ulysses_anything": sharding.ulysses_anything,
        "ring_degree together with ulysses_degree": min(sharding.mesh_shape) > 1,
    }
    for name, is_present in obstacles.items():
        if is_present:
            raise ValueError(
                f"tileattn does not support {name} under context parallelism; "
                "choose another attention back end for this model"
            )
