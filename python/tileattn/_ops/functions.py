"""The options of a call that are functions, as the traces that travel to the binding."""

from __future__ import annotations

from typing import Any

from tileattn._arguments import refusal, wrong_type
from tileattn._functions.blocks import BlockMask, trace_function, with_tables
from tileattn._functions.tape import Trace, reads_index
from tileattn._functions.tracing import trace_mask, trace_score
from tileattn._ops.call import DENSE, Call


def with_traces(call: Call) -> Call:
    """Functions are traced in every call, since the variables that they capture may be rebound."""
    score_mod, mask_mod, block_mask = call.score_mod, call.mask_mod, call.block_mask
    if score_mod is None and mask_mod is None and block_mask is None:
        return call
    traces: dict[str, Any] = {}
    if _is_untraced(score_mod):
        traces["score_mod"] = trace_score(score_mod, call.q)
    if _is_untraced(mask_mod):
        traces["mask_mod"] = trace_mask("mask_mod", mask_mod, call.q)
    if _is_untraced(block_mask):
        if not isinstance(block_mask, BlockMask):
            raise wrong_type("block_mask", block_mask, "a tileattn.BlockMask or None")
        _check_fits(block_mask, call)
        function = trace_function(block_mask, call.q)
        if mask_mod is None and _outgrows_tables(function, block_mask, call):
            traces |= {"mask_mod": function, "block_mask": None}
        else:
            traces["block_mask"] = with_tables(function, block_mask)
    return call._replace(**traces)


def _is_untraced(function: object) -> bool:
    return function is not None and not isinstance(function, Trace)


def _outgrows_tables(function: Trace, mask: BlockMask, call: Call) -> bool:
    """Whether the call may have scores for which the function's tables were not worked out."""
    if mask.q_offset is None or mask.mask_mod is None:
        return False  # tables that were given decide
    if call.kind != DENSE:
        return True  # only the device knows its lengths and offsets
    if len(call.q.shape) != 4:
        return False  # the core says what is wrong
    axes = (
        ("batch", mask.keep.shape[0], call.q.shape[0]),
        ("head", mask.keep.shape[1], call.q.shape[2]),
    )
    return any(
        own == 1 and size != 1 and reads_index(function.code, name) for name, own, size in axes
    )


def _check_fits(mask: BlockMask, call: Call) -> None:
    """Its blocks are right only at the positions for which they were worked out."""
    if mask.seq_lengths is None or call.kind != DENSE:
        return
    if len(call.q.shape) != 4 or len(getattr(call.k, "shape", ())) != 4:
        return  # the core says what is wrong
    seq_q, seq_k = call.q.shape[1], call.k.shape[1]
    if seq_q != mask.seq_lengths[0] or seq_k != mask.seq_lengths[1]:
        text = f" is for (seq_q, seq_k) = {mask.seq_lengths}, but the call has {(seq_q, seq_k)}"
        raise refusal(ValueError, "block_mask", f"{text}; make one for these lengths")
    offset = seq_k - seq_q if call.q_offset is None else call.q_offset
    is_known = not isinstance(offset, type(call.q))
    if mask.q_offset is not None and not (is_known and offset == mask.q_offset):
        actual = f"{offset}" if is_known else "known only on the device"
        text = f" is for a q_offset of {mask.q_offset}, but the call's is {actual}"
        cure = "; pass the same integer to both, or pass the function as mask_mod"
        raise refusal(ValueError, "block_mask", text + cure)
