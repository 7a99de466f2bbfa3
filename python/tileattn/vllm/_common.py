"""What the back ends for ordinary attention and for MLA share."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import tileattn
from tileattn import _core
from tileattn.vllm import _name_in


class Capabilities:
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return _name_in(AttentionBackendEnum)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        named_dtype = getattr(torch, kv_cache_dtype or "auto", dtype)
        if named_dtype != dtype:
            return f"a KV cache of {kv_cache_dtype} needs a model of that dtype"
        if is_fp8(kv_cache_dtype) and head_size % 16:
            return "an FP8 KV cache needs a head size that is a multiple of 16"
        if head_size > 256 and _gpu_of(device_capability).widest_head == 256:
            return "this GPU's shared memory holds heads only up to 256"
        return None


def _gpu_of(capability: Any) -> _core.Gpu:
    return _core.Gpu.known(f"{capability.major}.{capability.minor}")


def is_fp8(kv_cache_dtype: str | None) -> bool:
    return kv_cache_dtype is not None and kv_cache_dtype.startswith("fp8")


def as_stored(cache: Tensor) -> Tensor:
    """vLLM holds an FP8 cache as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache


def warm_up(cache_spec: Any, layer_names: list[str], config: Any, device: torch.device) -> None:
    """Takes a metadata builder's arguments, because the page size is not known before those."""
    layers = config.compilation_config.static_forward_context

    def rehearse() -> None:
        with torch.device(device), torch.inference_mode():
            for name in layer_names:
                layers[name].impl.rehearse(layers[name], cache_spec)

    tileattn.warm_up(rehearse)


def one_token() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The query offsets, lengths, page table and slots of a request with one token."""
    offsets = torch.arange(2, dtype=torch.int32)
    return offsets, offsets[1:], offsets[None, :1], offsets[:1].long()
