"""Python for those parts of vLLM's GPU wheel that need its compiled extensions or a GPU."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backends.mla import prefill
from vllm.v1.sample.ops import topk_topp_sampler


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, name, _unused)
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = _gpt_oss_experts
    for name in ("empty", "zeros", "full", "arange"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
    mla_attention.get_mla_prefill_backend = prefill.get_mla_prefill_backend = _configured_prefill
    _custom_ops.gather_and_maybe_dequant_cache = _custom_ops.gather_mla_context_cache_cpu = _gather


def _unused(*arguments):
    raise AssertionError("a layer looks this operator up, but should then run its native code")


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _configured_prefill(config):
    """vLLM obeys that setting only on a GPU."""
    return config.attention_config.mla_prefill_backend.get_class()


def _gpt_oss_experts(out, tokens, w13, w2, bias13, bias2, weights, experts, *_):
    both = torch.einsum("teoi,ti->teo", w13[experts], tokens) + bias13[experts]
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    results = torch.einsum("teoi,tei->teo", w2[experts], hidden) + bias2[experts]
    out.copy_(torch.einsum("teo,te->to", results, weights))


def _gather(src_cache, dst, block_table, cu_seq_lens, starts=None, seq_starts=None, **_):
    """Packs a run of each request's rows, which must not be quantised."""
    starts, page_size = seq_starts if starts is None else starts, src_cache.shape[1]
    for request, count in enumerate(cu_seq_lens.diff().tolist()):
        keys, first = starts[request] + torch.arange(count), cu_seq_lens[request]
        pages = block_table[request, keys // page_size]
        dst[first : first + count] = src_cache[pages, keys % page_size]
