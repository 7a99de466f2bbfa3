"""MLA. vLLM decodes in the absorbed form, and prefills in the expanded one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

import tileattn
from tileattn.vllm import _add, _name_in
from tileattn.vllm._common import Capabilities, as_stored, is_fp8, one_token, warm_up


class ExpandedPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return _name_in(MLAPrefillBackendEnum)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        offsets, most = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return tileattn.attention_varlen(
            q, k, v, offsets, offsets, max_seqlen_q=most, max_seqlen_k=most, causal=True,
            scale=self.scale, return_lse=return_softmax_lse, out=out,
        )  # fmt: skip

    def run_prefill_context_chunk(
        self, *, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **which: Any
    ) -> tuple[Tensor, Tensor]:
        if chunk := which.get("chunk"):
            queries, keys, most_keys = chunk, chunk.cu_seq_lens, chunk.max_seq_len
        else:  # 0.26 gives its index
            queries, index = self._prefill_metadata, which["chunk_idx"]
            chunks = queries.chunked_context
            keys, most_keys = chunks.cu_seq_lens[index], chunks.max_seq_lens[index]
        return tileattn.attention_varlen(
            q, k, v, queries.query_start_loc, keys, max_seqlen_q=queries.max_query_len,
            max_seqlen_k=most_keys, scale=self.scale, return_lse=True, out=out,
        )  # fmt: skip


class LatentStepBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if envs.VLLM_BATCH_INVARIANT:  # the two forms round differently, so all is absorbed
            self.reorder_batch_threshold = self.vllm_config.scheduler_config.max_num_batched_tokens
        warm_up(*arguments)


class LatentImpl(MLACommonImpl):
    supports_dcp = supports_pcp = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if settings[name]:
                raise NotImplementedError(f"tileattn's MLA back end takes no {name}")
        config = get_current_vllm_config()
        if config.parallel_config.decode_context_parallel_size > 1:
            raise NotImplementedError("tileattn does not support decode context parallelism")
        self.supports_quant_query_input = False
        self._dtype, self._is_invariant = config.model_config.dtype, bool(envs.VLLM_BATCH_INVARIANT)
        if config.attention_config.mla_prefill_backend is None:
            path = f"{__name__}.ExpandedPrefill"
            _add(MLAPrefillBackendEnum, register_mla_prefill_backend, path)
            own = MLAPrefillBackendEnum[ExpandedPrefill.get_name()]
            if own.get_path() == path:  # or another plug-in has that name
                config.attention_config.mla_prefill_backend = own

    def rehearse(self, layer: Any, cache_spec: Any) -> None:
        """Makes each kind of call that the layer can make."""
        offsets, lengths, table, slots = one_token()
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=self._dtype)
        cache = torch.zeros(1, cache_spec.block_size, self.head_size, dtype=cache_spec.dtype)
        compressed, rotated = q[:, 0, : self.kv_lora_rank], q[:, :1, self.kv_lora_rank :]
        self.do_kv_cache_update(
            compressed, rotated, cache, slots, self.kv_cache_dtype, layer._k_scale
        )
        self._attend(layer, q, cache, offsets, lengths, table)
        if isinstance(layer.prefill_backend, ExpandedPrefill) and not self._is_invariant:
            q, v = (q.new_zeros(*q.shape[:2], dim) for dim in (self.qk_head_dim, self.v_head_dim))
            for causal in (True, False):
                tileattn.attention_varlen(
                    q, q, v, offsets, offsets, max_seqlen_q=1, max_seqlen_k=1, causal=causal
                )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        slots = slot_mapping.flatten()[: len(k_pe)]
        rows = torch.cat([kv_c_normed[:, None], k_pe], dim=-1)[: len(slots)]
        scale = k_scale if is_fp8(kv_cache_dtype) else None
        tileattn.append_kv(_one_head(kv_cache), None, rows, None, slots=slots, k_scale=scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        requests = attn_metadata.decode
        offsets = attn_metadata.query_start_loc[: len(requests.seq_lens) + 1]
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        out = self._attend(layer, q, kv_cache, offsets, requests.seq_lens, requests.block_table)
        return out, None

    def _attend(
        self, layer: Any, q: Tensor, kv_cache: Tensor, offsets: Tensor, lengths: Tensor,
        table: Tensor,
    ) -> Tensor:  # fmt: skip
        cache = _one_head(kv_cache)
        scale = layer._k_scale if is_fp8(self.kv_cache_dtype) else None
        return tileattn.attention_paged(
            q, cache, cache[..., : self.kv_lora_rank], cu_seqlens_q=offsets, seqlens_k=lengths,
            page_table=table, causal=True, scale=self.scale, k_scale=scale, v_scale=scale,
            batch_invariant=self._is_invariant,
        )  # fmt: skip


def _one_head(kv_cache: Tensor) -> Tensor:
    return as_stored(kv_cache)[:, :, None]


class LatentBackend(Capabilities, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentStepBuilder]:
        return LatentStepBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 577, 8))
