"""Ring attention: the queries stay, and the keys and values go round."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops.call import DIFFERENTIABLE_COUNT, Call, Gradients, Results
from tileattn._ops.kernels import backward
from tileattn._ops.reserve_sms import reserve_sms
from tileattn._ops.torch import derivatives
from tileattn.distributed._documents import Documents, Packing, packing_of
from tileattn.distributed._group import Group, Transfer
from tileattn.distributed._layout import Layout
from tileattn.distributed._partials import Partial, join_saved, split_saved
from tileattn.distributed._schedule import Block, Reach, Step, steps_of


def attend(
    call: Call, group: Group, layout: Layout, documents: Documents | None, reserved_sms: int
) -> Any:
    sides = call.window or (None, None)
    left, right = (None if side is None else operator.index(side) for side in sides)
    reach = Reach(left, 0 if call.causal else right)
    steps = steps_of(group.rank, layout, call.q.shape[1], reach, call.alibi_slopes is not None)
    shards = None if documents is None else documents.of_shards(layout, call.q.shape[1])
    ring = _Ring(group, steps, shards, reserved_sms if group.sends_with_sms(call.k) else 0)
    apply: Any = _RingAttention.apply
    results = apply(*call[:DIFFERENTIABLE_COUNT], call, ring)
    return results if call.return_lse else results[0]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call, ctx.ring = arguments[-2:]
        out, lse, saved = ctx.ring.forward(call)
        derivatives.save_attention(ctx, call, out, lse, saved)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        return (*derivatives.attention_gradients(ctx, d_out, d_lse, ctx.ring.backward), None, None)


class _Ring:
    """Both directions on one rank. All sums over blocks are float32 and are rounded once."""

    def __init__(
        self, group: Group, steps: Sequence[Step], shards: list[Documents] | None, reserved_sms: int
    ) -> None:
        self._group, self._steps, self._shards = group, steps, shards
        self._reserved_sms = reserved_sms
        self._packings: dict[int, list[Packing | None]] = {}

    def forward(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        whole = Partial.of_no_keys(call.q, call.v)
        for step, _, in_hand in self._visits(call._replace(sinks=None)):
            with self._room_for_transfers(step):
                for block, packing in self._blocks(step):
                    whole.rows(block.rows).add(_partial_of(block, packing, in_hand))
        return whole.finish(call.sinks, call.q.dtype)

    def backward(
        self, call: Call, results: Results, wants_d_bias: bool, wants_d_sinks: bool, *_: object
    ) -> Gradients:
        """The sums for another rank's keys follow those keys one step behind, and then go home."""
        d_q, *own = _zeros_like(call.q, call.k, call.v)
        d_sinks = _zeros_like(call.sinks)[0] if wants_d_sinks else None
        arriving: Transfer | None = None
        for step, onward, in_hand in self._visits(call):
            with self._room_for_transfers(step, arriving):
                parts = [
                    _gradients_of(block, packing, in_hand, results, wants_d_sinks)
                    for block, packing in self._blocks(step)
                ]
            if step.distance == 0:
                d_k, d_v = own
            else:
                d_k, d_v = _zeros_like(*own) if arriving is None else arriving.wait()
            for block, part in zip(step.blocks, parts, strict=True):
                d_q[:, block.rows].add_(part.d_q)
                d_k[:, block.keys].add_(part.d_k)
                d_v[:, block.keys].add_(part.d_v)
                if d_sinks is not None and block.is_diagonal:
                    d_sinks.add_(part.d_sinks)
            if step.distance != 0:
                arriving = self._group.shift([d_k, d_v], onward)
        if arriving is not None:
            for total, from_others in zip(own, arriving.wait(), strict=True):
                total.add_(from_others)
        d_q, d_k, d_v = (total.to(call.q.dtype) for total in (d_q, *own))
        return Gradients(d_q, d_k, d_v, d_sinks=d_sinks)

    def _room_for_transfers(
        self, step: Step, sums: Transfer | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Keys are in flight during every step but the last."""
        is_in_flight = step is not self._steps[-1] or sums is not None
        if is_in_flight and self._reserved_sms:
            return reserve_sms(self._reserved_sms)
        return contextlib.nullcontext()

    def _blocks(self, step: Step) -> Iterator[tuple[Block, Packing | None]]:
        """The backward reuses the forward's packings, each of which costs several small kernels."""
        if step.distance not in self._packings:
            rank, shards = self._group.rank, self._shards
            self._packings[step.distance] = [
                packing_of(block, shards[rank], shards[rank - step.distance]) if shards else None
                for block in step.blocks
            ]
        return zip(step.blocks, self._packings[step.distance], strict=True)

    def _visits(self, call: Call) -> Iterator[tuple[Step, int, Call]]:
        """Each step, how far it is from there to the next or home, and a call with its keys."""
        for step, following in zip(self._steps, self._steps[1:], strict=False):
            onward = following.distance - step.distance
            # A transfer waits for all that is queued before it, so it must precede the kernels.
            transfer = self._group.shift([call.k, call.v], onward)
            yield step, onward, call
            k, v = transfer.wait()
            call = call._replace(k=k, v=v)
        last = self._steps[-1]
        yield last, self._group.size - last.distance, call


def _call_of(block: Block, packing: Packing | None, call: Call) -> Call:
    dense = call._replace(
        q=call.q[:, block.rows],
        k=call.k[:, block.keys],
        v=call.v[:, block.keys],
        q_offset=block.q_offset,
        causal=call.causal and block.is_masked,
        window=call.window if block.is_masked else None,
    )
    return dense if packing is None else packing.applied_to(dense)


def _partial_of(block: Block, packing: Packing | None, call: Call) -> Partial:
    out, lse, saved = derivatives.forward_and_save(_call_of(block, packing, call))
    if packing is not None:
        out, lse = out.unsqueeze(0), lse.unsqueeze(0)
    return Partial.of_forward(out, lse, saved)


def _gradients_of(
    block: Block, packing: Packing | None, call: Call, results: Results, wants_d_sinks: bool
) -> Gradients:
    """Packed gradients lack the batch axis."""
    rows, batch = block.rows, slice(None) if packing is None else 0
    out, lse, saved, d_out, d_lse = results
    saved = join_saved(*(part[:, :, rows] for part in split_saved(saved, lse.shape)))
    lse, d_lse = (None if x is None else x[batch, :, rows].contiguous() for x in (lse, d_lse))
    of_rows = Results(out[batch, rows], lse, saved, d_out[batch, rows], d_lse)
    call, wants_d_sinks = _call_of(block, packing, call), wants_d_sinks and block.is_diagonal
    return Gradients(*backward(FRAMEWORK, call, of_rows, False, wants_d_sinks))


def _zeros_like(*tensors: Tensor) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in tensors]
