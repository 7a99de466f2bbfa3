"""Other libraries' attention, on tileattn's layout and with its semantics."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tileattn._bench.harness import Arguments, Attend
from tileattn._bench.machine import is_installed, torch_runs_on
from tileattn._bench.workloads import FP8_SCALES, Workload

_LARGEST_GPU_DIM = 256
# It is SDPA's choice for a learned bias. Unless it is named, it runs on nothing else.
BIAS_PEER = "torch-efficient"


@dataclass(frozen=True)
class Peer:
    device: str
    module: str
    adapter: Callable[[Workload, Arguments], Attend]
    features: tuple[str, ...] = ()
    reads_pages: bool = False  # the others get a paged cache's keys as a contiguous one

    def bind(self, workload: Workload, arguments: Arguments) -> Attend:
        offered = ("backward", "page_size", *self.features)
        if lacking := [name for name in workload.features.names if name not in offered]:
            raise ValueError(f"it has no counterpart of {' or '.join(lacking)}")
        if self.device == "cuda" and workload.shape.dim > _LARGEST_GPU_DIM:
            raise ValueError(f"it takes head dims up to {_LARGEST_GPU_DIM}")
        return self.adapter(workload, arguments)

    def obstacle(self, device: str) -> str | None:
        if device != self.device:
            return f"it runs only with --device {self.device}"
        if not is_installed(self.module):
            return f"{self.module} is not installed"
        if not torch_runs_on(device):
            return "it needs a PyTorch that can use the GPU"
        return None


def _sdpa(backends: list[str], workload: Workload, arguments: Arguments) -> Attend:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    shape = workload.shape
    masked = shape.causal and shape.seq_q > 1  # a lone query is the last, and sees every key
    if masked and shape.seq_q != shape.seq_k:
        raise ValueError("its causal mask is aligned top-left, so seq_q must equal seq_k")
    options: dict[str, Any] = {"is_causal": masked}
    options["attn_mask"] = arguments.get("bias", arguments.get("mask"))
    if shape.kv_heads != shape.heads:
        options["enable_gqa"] = True
    allowed = [getattr(SDPBackend, backend) for backend in backends]

    def attend(*inputs: Any) -> Any:
        heads_first = (tensor.transpose(1, 2) for tensor in inputs)
        with sdpa_kernel(allowed):
            return scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)

    return attend


def _torch_fa2(workload: Workload, arguments: Arguments) -> Attend:
    """SDPA has no windows, packing or bottom-right causal mask, but the operator behind it does."""
    shape = workload.shape
    is_chunk = shape.causal and 1 < shape.seq_q < shape.seq_k
    if not (workload.features.packed or workload.features.window or is_chunk):
        return _sdpa(["FLASH_ATTENTION"], workload, arguments)
    import torch

    packing = _packing(arguments) or [None, None, shape.seq_q, shape.seq_k]
    options: dict[str, Any] = {
        "dropout_p": 0.0,
        "is_causal": shape.causal,
        "return_debug_mask": False,
    }
    if "window" in arguments:
        options["window_size_left"], options["window_size_right"] = _window_size(arguments)
    return lambda *inputs: torch.ops.aten._flash_attention_forward(*inputs, *packing, **options)[0]


def _flash_attn(module: str, reads_pages: bool, workload: Workload, arguments: Arguments) -> Attend:
    if workload.features.page_size:
        return _flash_attn_on_a_cache(module, reads_pages, workload, arguments)
    package, packing = importlib.import_module(module), _packing(arguments)
    function = package.flash_attn_varlen_func if packing else package.flash_attn_func
    alike = ("causal", "softcap", "alibi_slopes", "deterministic")
    options = {name: arguments[name] for name in alike if name in arguments}
    options |= _descales(workload, arguments)
    if "window" in arguments:
        options["window_size"] = _window_size(arguments)
    if module == "flash_attn_interface" and workload.shape.seq_q < workload.shape.seq_k:
        options["num_splits"] = 0  # it then chooses its KV splits, and by default has none

    def attend(*inputs: Any) -> Any:
        result = function(*inputs, *packing, **options)
        return result[0] if isinstance(result, tuple) else result  # early 3.0 adds the LSE

    return attend


def _flash_attn_on_a_cache(
    module: str, reads_pages: bool, workload: Workload, arguments: Arguments
) -> Attend:
    options = {"causal": workload.shape.causal, "cache_seqlens": arguments["seqlens_k"]}
    options |= _descales(workload, arguments)
    if reads_pages:
        options["page_table"] = arguments["page_table"]
    if workload.features.seqlens_q:
        options |= {"cu_seqlens_q": arguments["cu_seqlens_q"], "max_seqlen_q": workload.shape.seq_q}
    return functools.partial(importlib.import_module(module).flash_attn_with_kvcache, **options)


def _descales(workload: Workload, arguments: Arguments) -> Arguments:
    """FlashAttention-3's scales, which are (batch, kv_heads). Its queries are always e4m3 too."""
    if not workload.features.fp8:
        return {}
    sizes = (len(workload.features.packed) or workload.shape.batch, workload.shape.kv_heads)
    like = arguments["k_scale"]
    return {f"{name}_descale": like.new_full(sizes, scale) for name, scale in FP8_SCALES.items()}


def _packing(arguments: Arguments) -> list[Any]:
    """What follows q, k and v in FlashAttention's packed calls; nothing for other calls."""
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return [arguments[name] for name in names if name in arguments]


def _window_size(arguments: Arguments) -> tuple[int, ...]:
    return tuple(-1 if side is None else side for side in arguments["window"])


def _in_sdpa(device: str, backends: list[str], *features: str) -> Peer:
    adapter = functools.partial(_sdpa, backends)
    return Peer(device, "torch", adapter, ("dim_v", "bias", "learned", "mask", *features))


def _in_package(module: str, *features: str, reads_pages: bool = False) -> Peer:
    adapter = functools.partial(_flash_attn, module, reads_pages)
    common = ("packed", "window", "softcap", "seqlens_k", "deterministic")
    return Peer("cuda", module, adapter, (*common, *features), reads_pages)


PEERS = {
    "torch-fa2": Peer("cuda", "torch", _torch_fa2, ("packed", "window", "deterministic")),
    "torch-cudnn": _in_sdpa("cuda", ["CUDNN_ATTENTION"]),
    BIAS_PEER: _in_sdpa("cuda", ["EFFICIENT_ATTENTION"]),
    "flash-attn-2": _in_package("flash_attn", "alibi"),  # its pages are multiples of 256
    "flash-attn-3": _in_package(
        "flash_attn_interface", "dim_v", "seqlens_q", "fp8", reads_pages=True
    ),
    "torch-sdpa": _in_sdpa("cpu", ["FLASH_ATTENTION", "MATH"], "deterministic"),
}


def choose_peers(wanted: list[str] | None, usual: list[str], device: str) -> list[str]:
    """Those wanted, which must all be there; or else those of the usual ones that are."""
    if wanted is None:
        return [name for name in usual if not PEERS[name].obstacle(device)]
    for name in wanted:
        if obstacle := PEERS[name].obstacle(device):
            raise ValueError(f"the peer {name} cannot run: {obstacle}")
    return wanted
