"""What the forward saves for the backward, as src/core/saved_layout.hpp lays it out."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops.call import Call
from tileattn._ops.forward import forward

RESIDUAL_COLUMNS = 32
ROW_SUM_WORDS = 4


def forward_and_save(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, saved = forward(FRAMEWORK, call._replace(return_lse=True, saves=True))
    # As floats, its bytes could pass for NaN, or be rounded by a hook that compresses activations.
    return out, lse, saved.view(torch.int32)


def saved_words(q: Tensor, v: Tensor) -> Any:
    """Sizes may be symbolic."""
    groups = 0 if q.dtype == torch.float32 else -(-v.shape[-1] // RESIDUAL_COLUMNS)
    return math.prod(q.shape[:-1]) * (groups * RESIDUAL_COLUMNS // 4 + ROW_SUM_WORDS)
