"""Ordinary attention: one call for all prefills and decodes of a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

import tileattn
from tileattn.vllm._common import Capabilities, as_stored, is_fp8, warm_up

_WITHOUT_A_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class Step:
    """The fields have the names that vLLM gives them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class StepBuilder(AttentionMetadataBuilder):
    # The kernels read all lengths on the device, so one graph serves any batch.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:  # vLLM's is abstract
        super().__init__(*arguments, **keywords)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        # The plan goes by the table's width. Powers of two keep the plans few.
        pages = -(-common_attn_metadata.max_seq_len // self.kv_cache_spec.block_size)
        return _step_of(common_attn_metadata, 1 << int(pages).bit_length())

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        return _step_of(common_attn_metadata, None)


def _step_of(common: Any, most_pages: int | None) -> Step:
    if isinstance(common.causal, Tensor):
        raise NotImplementedError("tileattn needs all requests of a step to be causal, or none")
    return Step(
        common.num_actual_tokens,
        common.max_query_len,
        common.query_start_loc,
        common.seq_lens,
        common.block_table_tensor[..., :most_pages],
        common.slot_mapping,
        common.causal,
    )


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
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": logits_soft_cap or None,
            # The causal mask hides the right side in a decoder.
            "window": (sliding_window - 1, sliding_window - 1) if sliding_window else None,
            "alibi_slopes": None,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        if alibi_slopes is not None:  # models are built with their device as the default
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        has_cache, options = self.attn_type not in _WITHOUT_A_CACHE, self._options
        warm_up(
            act_dtype,
            self.head_size,
            varlen=True,
            paged=has_cache,
            fp8_kv=has_cache and is_fp8(self.kv_cache_dtype),
            window=options["window"] is not None,
            softcap=options["softcap"] is not None,
            alibi=options["alibi_slopes"] is not None,
            sinks=self.sinks is not None,
            batch_invariant=bool(options["batch_invariant"]),
        )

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
        options: dict[str, Any] = {"sinks": self.sinks, "out": output[:tokens], **self._options}
        if self.attn_type in _WITHOUT_A_CACHE:
            tileattn.attention_varlen(
                query[:tokens], key[:tokens], value[:tokens], offsets, offsets,
                max_seqlen_q=step.max_query_len, max_seqlen_k=step.max_query_len, **options,
            )  # fmt: skip
        else:
            k_cache, v_cache = self._caches_in(kv_cache)
            tileattn.attention_paged(
                query[:tokens], k_cache, v_cache, cu_seqlens_q=offsets,
                seqlens_k=step.seq_lens, page_table=step.block_table, causal=step.causal,
                **self._scales_of(layer), **options,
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
