"""A workload's features as tileattn's keyword arguments, which all input sets and peers share."""

from __future__ import annotations

from typing import Any

import numpy as np

from tileattn._bench.pages import page_table
from tileattn._bench.rigs import Rig
from tileattn._bench.workloads import Workload

Arguments = dict[str, Any]

# It outweighs hundreds of keys, so that the check notices when it is left out.
_LARGEST_SINK = 7


def arguments_for(workload: Workload, rig: Rig) -> Arguments:
    shape, features = workload.shape, workload.features
    arguments: Arguments = {"causal": shape.causal}
    if features.packed:
        bounds = rig.from_numpy(np.cumsum([0, *features.packed], dtype=np.int32))
        arguments["cu_seqlens_q"] = arguments["cu_seqlens_k"] = bounds
        arguments["max_seqlen_q"] = arguments["max_seqlen_k"] = max(features.packed)
    if features.page_size:
        arguments["seqlens_k"] = rig.from_numpy(np.array(workload.key_counts, np.int32))
        arguments["page_table"] = rig.from_numpy(page_table(workload))
    if features.seqlens_q:
        bounds = rig.from_numpy(np.cumsum([0, *features.seqlens_q], dtype=np.int32))
        arguments["cu_seqlens_q"] = bounds
    if features.window:
        arguments["window"] = features.window
    if features.softcap:
        arguments["softcap"] = features.softcap
    if features.alibi:
        slopes = 2 ** (-8 * np.arange(1, shape.heads + 1) / shape.heads)
        arguments["alibi_slopes"] = rig.from_numpy(slopes.astype(np.float32))
    if features.sinks:
        sinks = np.linspace(_LARGEST_SINK, 0, shape.heads, dtype=np.float32)
        arguments["sinks"] = rig.from_numpy(sinks)
    if features.bias:
        arguments["bias"] = rig.random((1, shape.heads, shape.seq_q, shape.seq_k), shape.dtype)
    if features.mask == "padding":
        arguments["mask"] = rig.from_numpy(np.ones((shape.batch, 1, 1, shape.seq_k), np.bool_))
    if features.mask == "random":
        arguments["mask"] = rig.random((shape.batch, 1, shape.seq_q, shape.seq_k), "bool")
    if features.key_range:
        arguments["key_range"] = rig.from_numpy(
            np.array([[0, shape.seq_k]] * shape.batch, np.int32)
        )
    if features.deterministic:
        arguments["deterministic"] = True
    return arguments
