"""Which calls `route_sdpa` leaves to PyTorch because PyTorch is faster.

On sm_100 and sm_103, cuDNN multiplies with tcgen05 and tileattn with mma.sync. That matters only
if the multiplications bound a call's time. The limits are estimates: no such GPU has run this.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn.torch import _sdpa_checks
from tileattn.torch._marks import run_while_tracing
from tileattn.torch._sdpa_checks import PLAIN_TYPES

# At an assumed 400 TFLOP/s and 8 TB/s: about as long as a launch, and as moving a byte.
_LEAST_FLOPS = 4_000_000_000
_LEAST_FLOPS_PER_BYTE = 50
_WIDEST_CUDNN_HEAD = 128
_HAS_TCGEN05: dict[torch.device, bool] = {}


def is_pytorch_faster(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, has_gqa: bool
) -> bool:
    """It ignores the grad mode and `sdpa_kernel`, which may differ in a recomputation."""
    if type(query) not in PLAIN_TYPES or not _has_tcgen05(query.device):
        return False
    for tensor in (query, key, value):
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.dim() != 4:
            return False
    batch, heads, seq_q, dim = query.shape
    kv_batch, kv_heads, seq_k, dim_v = value.shape
    # Without cuDNN, PyTorch would run kernels of the same kind as ours, or write the scores out.
    suits_cudnn = (
        (mask is None or type(mask) in PLAIN_TYPES)
        and batch == kv_batch == key.shape[0]
        and kv_heads == key.shape[1]
        and (has_gqa or heads == kv_heads)
        and dim <= _WIDEST_CUDNN_HEAD
        and dim_v <= _WIDEST_CUDNN_HEAD
        and dim % 8 == dim_v % 8 == 0
    )
    if not suits_cudnn:
        return False
    scores = seq_q * seq_k
    if is_causal:
        seq_k = min(seq_q, seq_k)
        scores = seq_q * seq_k - seq_k * seq_k // 2
    flops = 2 * batch * heads * scores * (dim + dim_v)
    moved_bytes = 2 * batch * (heads * seq_q + kv_heads * seq_k) * (dim + dim_v)
    return flops >= _LEAST_FLOPS and flops >= _LEAST_FLOPS_PER_BYTE * moved_bytes


@run_while_tracing
def _has_tcgen05(device: torch.device) -> bool:
    answer = _HAS_TCGEN05.get(device)
    if answer is None:
        answer = _HAS_TCGEN05[device] = _sdpa_checks.capability(device)[0] == 10
    return answer
