"""FlopCounterMode counts tileattn's calls as it counts PyTorch's own attention."""

import subprocess
import sys

import pytest

import tileattn

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import (  # noqa: E402
    FlopCounterMode,
    sdpa_backward_flop_count,
    sdpa_flop_count,
)

HEADS, KV_HEADS, DIM, DIM_V = 4, 2, 16, 8


def inputs(queries, keys, device="cpu", requires_grad=False):
    shapes = (*queries, HEADS, DIM), (*keys, KV_HEADS, DIM), (*keys, KV_HEADS, DIM_V)
    return [torch.randn(x, device=device, requires_grad=requires_grad) for x in shapes]


def pytorchs(lengths, backward=False):
    """For sequences of these (queries, keys). Its formulas take no grouped heads."""
    total = 0
    for seq_q, seq_k in lengths:
        q, k, v = (1, HEADS, seq_q, DIM), (1, HEADS, seq_k, DIM), (1, HEADS, seq_k, DIM_V)
        d_out = (1, HEADS, seq_q, DIM_V)
        total += sdpa_backward_flop_count(d_out, q, k, v) if backward else sdpa_flop_count(q, k, v)
    return total


def counted(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"return_max_scores": True}], ids=str)
def test_dense(device, options):
    q, k, v = inputs((3, 5), (3, 7), device, requires_grad=True)
    lengths = [(5, 7)] * 3

    def attend():
        return tileattn.attention(q, k, v, return_lse=True, **options)[0].sum()

    forward, backward = pytorchs(lengths), pytorchs(lengths, backward=True)
    assert counted(torch.no_grad()(attend)) == forward
    assert counted(lambda: attend().backward()) == forward + backward
    assert counted(attend().backward) == backward  # of a forward that the counter did not see


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_packed(device):
    q, k, v = inputs((9,), (12,), device, requires_grad=True)
    offsets = torch.tensor([0, 2, 8, 0, 3]), torch.tensor([0, 5, 12, 0, 3])  # with an unused tail
    lengths = [(2, 5), (6, 7)]
    flops = counted(lambda: tileattn.attention_varlen(q, k, v, *offsets).sum().backward())
    assert flops == pytorchs(lengths) + pytorchs(lengths, backward=True)


def test_unknown_lengths_count_as_the_longest():
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    call = tileattn.attention_varlen, *inputs((9,), (12,), "meta"), offsets, offsets
    assert counted(*call, max_seqlen_q=6, max_seqlen_k=7) == pytorchs([(6, 7)] * 2)
    assert counted(*call) == pytorchs([(9, 12)])
    call = tileattn.attention_paged, *inputs((3, 2), (3, 8), "meta")
    assert counted(*call, seqlens_k=offsets) == pytorchs([(2, 8)] * 3)


def test_paged():
    q, k, v = inputs((2, 3), (6, 4))
    cache = {"seqlens_k": torch.tensor([5, 12]), "page_table": torch.arange(6).view(2, 3)}
    assert counted(tileattn.attention_paged, q, k, v, **cache) == pytorchs([(3, 5), (3, 12)])
    cache["cu_seqlens_q"] = torch.tensor([0, 1, 6])
    flops = counted(tileattn.attention_paged, q.flatten(0, 1), k, v, **cache)
    assert flops == pytorchs([(1, 5), (5, 12)])


def test_key_indices_count_only_the_chosen_keys():
    indices = torch.zeros(1, 5, 3, dtype=torch.int32)
    flops = counted(tileattn.attention, *inputs((1, 5), (1, 70)), key_indices=indices)
    assert flops == pytorchs([(5, 3)])


def test_per_sample_gradients():
    gradient = torch.func.grad(lambda *x: tileattn.attention(*x).sum())
    flops = counted(torch.vmap(gradient), *inputs((3, 1, 5), (3, 1, 7)))
    assert flops == pytorchs([(5, 7)] * 3) + pytorchs([(5, 7)] * 3, backward=True)


def test_a_counter_may_be_older_than_the_operators():
    program = """
import tileattn, torch
from torch.utils.flop_counter import FlopCounterMode
x = torch.ones(1, 2, 1, 8)
with FlopCounterMode(display=False) as counter:
    tileattn.attention(x, x, x)
assert counter.get_total_flops() == 128
"""
    subprocess.run([sys.executable, "-c", program], check=True)
