"""The arguments of an attention call, as they travel to the binding."""

from typing import Any, NamedTuple


class Call(NamedTuple):
    """In the order of the binding's `Argument`. An Exchange takes a bare tuple, which is cheaper.

    Only the flags have been checked. An array is a framework's, or its `_core.View`.
    """

    q: Any
    k: Any
    v: Any
    causal: bool
    window: object
    scale: object
    softcap: object
    alibi_slopes: Any
    sinks: Any
    bias: Any
    mask: Any
    q_offset: Any
    key_range: Any
    return_lse: bool
    out: Any
    config: object
    packed: bool
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    max_seqlen_q: object
    max_seqlen_k: object
