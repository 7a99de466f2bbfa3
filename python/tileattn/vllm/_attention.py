"""Ordinary attention: one call for all prefills and decodes of a step."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

import tileattn
from tileattn.vllm._common import Capabilities, as_stored, is_fp8, one_token, warm_up

_WITHOUT_A_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class Step:
    """All fields but the last have the names that vLLM gives them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    only_decodes: bool


class StepBuilder(AttentionMetadataBuilder):
    # The kernels read all lengths on the device, so one graph serves any batch.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        warm_up(*arguments)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise NotImplementedError("tileattn needs all requests of a step to be causal, or none")
        # The plan goes by the table's width. Powers of two keep the plans few.
        pages = -(-common.max_seq_len // self.kv_cache_spec.block_size)
        has_token_each = common.max_query_len == 1 and common.num_actual_tokens == common.num_reqs
        return Step(
            common.num_actual_tokens,
            common.max_query_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor[..., : 1 << int(pages).bit_length()],
            common.slot_mapping,
            common.causal,
            has_token_each and _keeps_decodes_apart(self.vllm_config),
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        """A graph needs the whole table. vLLM's wrappers of a builder override only `build`."""
        common = copy.copy(common_attn_metadata)
        common.max_seq_len = common.block_table_tensor.shape[-1] * self.kv_cache_spec.block_size
        return self.build(0, common)


def _keeps_decodes_apart(config: Any) -> bool:
    """Otherwise a graph that was captured with a token for each request may replay other steps."""
    has_mixed_graphs = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return config.speculative_config is None and not has_mixed_graphs


class TileattnImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if self.dcp_world_size > 1:
            raise NotImplementedError("tileattn does not support decode context parallelism")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.sinks = head_size, float(scale), sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        # As for its own back ends, vLLM then rounds the queries to suit the FP8 tensor cores.
        self.supports_quant_query_input = (
            is_fp8(kv_cache_dtype)
            and attn_type not in _WITHOUT_A_CACHE
            and current_platform.is_device_capability(90)
            and head_size in (64, 128, 192, 256)
            and not envs.VLLM_BATCH_INVARIANT
        )
        self._options: dict[str, Any] = {
            "softcap": logits_soft_cap or None,
            # The causal mask hides the right side in a decoder.
            "window": (sliding_window - 1, sliding_window - 1) if sliding_window else None,
            "alibi_slopes": None,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        if alibi_slopes is not None:  # models are built with their device as the default
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)

    def rehearse(self, layer: Any, cache_spec: Any) -> None:
        """Makes each kind of call that the layer can make."""
        out = torch.zeros(1, self.num_heads, self.head_size, dtype=layer.dtype)
        q = out.to(torch.float8_e4m3fn) if self.supports_quant_query_input else out.clone()
        k = torch.zeros_like(out[:, : self.num_kv_heads])
        page = (self.num_kv_heads, cache_spec.block_size, 2 * self.head_size)
        cache = torch.zeros(1, *page, dtype=cache_spec.dtype)
        request = one_token()
        self.do_kv_cache_update(layer, k, k, cache, request[-1])
        # A drafter or a prefix-LM is not causal. Some models replace an instance's `forward`.
        for causal, only_decodes in [(True, False), (False, False), (True, True)]:
            step = Step(1, 1, *request, causal, only_decodes)
            TileattnImpl.forward(self, layer, q, k, k, cache, step, out)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_A_CACHE or kv_cache.numel() == 0:
            return
        tokens = min(len(key), len(slot_mapping))  # either may be padded for a graph
        k_cache, v_cache = self._caches_in(kv_cache)
        tileattn.append_kv(
            k_cache, v_cache, key[:tokens], value[:tokens], slots=slot_mapping[:tokens],
            **self._scales_of(layer),
        )  # fmt: skip

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("tileattn does not quantise its output")
        if (step := attn_metadata) is None:  # vLLM is measuring its memory
            return output.zero_()
        tokens, offsets = step.num_actual_tokens, step.query_start_loc
        q, out = query[:tokens], output[:tokens]
        # A model may set these two after the layer is made.
        options: dict[str, Any] = {"scale": self.scale, "sinks": self.sinks, **self._options}
        if self.attn_type in _WITHOUT_A_CACHE:
            tileattn.attention_varlen(
                q, key[:tokens], value[:tokens], offsets, offsets, out=out,
                max_seqlen_q=step.max_query_len, max_seqlen_k=step.max_query_len, **options,
            )  # fmt: skip
            return output

        if step.only_decodes:  # the kernels start sooner without offsets to read
            q, out, options["causal"] = q[:, None], out[:, None], True
        else:
            options |= {"cu_seqlens_q": offsets, "causal": step.causal}
        if self.supports_quant_query_input:
            options["q_scale"] = layer._q_scale
        k_cache, v_cache = self._caches_in(kv_cache)
        tileattn.attention_paged(
            q, k_cache, v_cache, seqlens_k=step.seq_lens, page_table=step.block_table,
            out=out, **self._scales_of(layer), **options,
        )  # fmt: skip
        return output

    def _caches_in(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Its axes are (pages, kv_heads, page_size, a key and then its value)."""
        rows = as_stored(kv_cache).transpose(1, 2)
        return rows[..., : self.head_size], rows[..., self.head_size :]

    def _scales_of(self, layer: Any) -> dict[str, Any]:
        if not is_fp8(self.kv_cache_dtype):
            return {}
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}


class TileattnBackend(Capabilities, AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[TileattnImpl]:
        return TileattnImpl

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 513, 8))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *_WITHOUT_A_CACHE)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # Only 0.26 asks for these two. Later releases lay the cache out themselves.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if include_num_layers_dimension:
            raise NotImplementedError  # which keeps each layer's cache apart
        return (0, 1, 2, 3) if get_kv_cache_layout() == "HND" else (0, 2, 1, 3)
