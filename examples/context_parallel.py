"""Context parallelism: one training step on a sequence that is sharded across the ranks.

torchrun --nproc-per-node 2 examples/context_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import tileattn
from tileattn.distributed import gather, ring_attention, shard, ulysses_attention

HEADS, DIM = 8, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--tokens-per-rank", type=int, default=512)
arguments = parser.parse_args()

device, backend = torch.device(arguments.device), "gloo"
if device.type == "cuda":
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus:  # NCCL needs a GPU for each rank
        backend = "nccl"
dist.init_process_group(backend)

torch.manual_seed(0)  # every rank gets the same weights and the same batch
seq = arguments.tokens_per_rank * dist.get_world_size()
inputs, targets = torch.randn(2, 1, seq, HEADS * DIM).to(device)
positions = torch.arange(seq, device=device)[None]
embedding = torch.nn.Embedding(seq, HEADS * DIM).to(device)
projection = torch.nn.Linear(HEADS * DIM, 3 * HEADS * DIM, bias=False).to(device)


def step(attention, inputs, targets, positions):
    """The layer's output and its weight's gradient, from whichever tokens it is given."""
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        qkv = projection(inputs + embedding(positions)).unflatten(-1, (3, HEADS, DIM))
        out = attention(*qkv.unbind(2), causal=True).flatten(2)
    loss = (out - targets).square().sum() / seq  # the ranks' losses add up to the whole
    return out.detach(), torch.autograd.grad(loss, projection.weight)[0]


def is_close(actual, expected):
    return bool((actual - expected).norm() < 0.02 * expected.norm())


expected_out, expected_gradient = step(tileattn.attention, inputs, targets, positions)
for attention in (ring_attention, ulysses_attention):
    out, gradient = step(attention, shard(inputs), shard(targets), shard(positions))
    dist.all_reduce(gradient)  # each rank has only its own tokens' contribution
    agrees = is_close(gather(out), expected_out) and is_close(gradient, expected_gradient)
    if dist.get_rank() == 0:
        print(f"{attention.__name__} agrees with one process: {agrees}")

dist.destroy_process_group()
