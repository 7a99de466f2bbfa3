"""Where a workload's keys lie in its paged cache."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileattn._bench.rigs import Inputs
from tileattn._bench.workloads import Workload


def page_table(workload: Workload) -> NDArray[np.int32]:
    """Shuffled, and the same at every call. Entries past a request's length name page 0."""
    counts = np.array(workload.page_counts)
    used = np.arange(counts.max()) < counts[:, None]
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(2).permutation(int(counts.sum()))
    return table


def unpaged(workload: Workload, inputs: Inputs, table: Any) -> Inputs:
    """The same tensors with k and v copied into (batch, seq_k, kv_heads, dim)."""
    q, *caches = inputs
    k, v = (cache[table].flatten(1, 2)[:, : workload.shape.seq_k] for cache in caches)
    return q, k, v
