"""Ring attention: the queries stay, and the keys and values go round."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops.call import DIFFERENTIABLE_COUNT, Call, Gradients, Results
from tileattn._ops.kernels import backward
from tileattn._ops.torch import derivatives
from tileattn.distributed._group import Group, Transfer
from tileattn.distributed._layout import Layout
from tileattn.distributed._partials import Partial, join_saved, split_saved
from tileattn.distributed._schedule import Block, Reach, Step, steps_of


def attend(call: Call, group: Group, layout: Layout) -> Any:
    sides = call.window or (None, None)
    left, right = (None if side is None else operator.index(side) for side in sides)
    reach = Reach(left, 0 if call.causal else right)
    steps = steps_of(group.rank, layout, call.q.shape[1], reach, call.alibi_slopes is not None)
    apply: Any = _RingAttention.apply
    results = apply(*call[:DIFFERENTIABLE_COUNT], call, _Ring(group, steps))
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

    def __init__(self, group: Group, steps: Sequence[Step]) -> None:
        self._group, self._steps = group, steps

    def forward(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        whole = Partial.of_no_keys(call.q, call.v)
        for step, _, in_hand in self._visits(call._replace(sinks=None)):
            for block in step.blocks:
                part = Partial.of_forward(*derivatives.forward_and_save(_call_of(block, in_hand)))
                whole.rows(block.rows).add(part)
        return whole.finish(call.sinks, call.q.dtype)

    def backward(
        self, call: Call, results: Results, wants_d_bias: bool, wants_d_sinks: bool, *_: object
    ) -> Gradients:
        """The sums for another rank's keys follow those keys one step behind, and then go home."""
        d_q, *own = _zeros_like(call.q, call.k, call.v)
        d_sinks = _zeros_like(call.sinks)[0] if wants_d_sinks else None
        arriving: Transfer | None = None
        for step, onward, in_hand in self._visits(call):
            parts = [_gradients_of(block, in_hand, results, wants_d_sinks) for block in step.blocks]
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


def _call_of(block: Block, call: Call) -> Call:
    return call._replace(
        q=call.q[:, block.rows],
        k=call.k[:, block.keys],
        v=call.v[:, block.keys],
        q_offset=block.q_offset,
        causal=call.causal and block.is_masked,
        window=call.window if block.is_masked else None,
    )


def _gradients_of(block: Block, call: Call, results: Results, wants_d_sinks: bool) -> Gradients:
    rows = block.rows
    out, lse, saved, d_out, d_lse = results
    saved = join_saved(*(part[:, :, rows] for part in split_saved(saved, lse.shape)))
    d_lse = None if d_lse is None else d_lse[..., rows].contiguous()
    of_rows = Results(out[:, rows], lse[..., rows].contiguous(), saved, d_out[:, rows], d_lse)
    wants_d_sinks = wants_d_sinks and block.is_diagonal
    return Gradients(*backward(FRAMEWORK, _call_of(block, call), of_rows, False, wants_d_sinks))


def _zeros_like(*tensors: Tensor) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in tensors]
