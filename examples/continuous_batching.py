"""Continuous batching: requests join and leave a fixed set of slots, under one CUDA graph.

Each step packs one token of every decoding request, and prefill chunks, into buffers of a fixed
size. Random q, k and v stand in for a model. This runs it without a GPU, and so without the graph:

    python continuous_batching.py --device cpu --requests 10 --slots 3 --longest 60 --budget 24
"""

import argparse
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import tileattn

HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64
PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def split_heads(qkv: Tensor) -> tuple[Tensor, ...]:
    return qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=-2)


@dataclass
class Request:
    prompt_length: int
    qkv: Tensor  # for all its tokens, including those still to be generated
    length: int = 0  # tokens in the cache
    pages: list[int] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def largest_error(self) -> float:
        dense = tileattn.attention(*split_heads(self.qkv[None]), causal=True)[0]
        return float((torch.cat(self.outputs) - dense).abs().max())


class Layer:
    """The paged KV cache and the graph's inputs. Their contents change, but not their addresses."""

    def __init__(self, settings: argparse.Namespace) -> None:
        slots, pages_a_slot = settings.slots, pages_for(settings.longest)
        floats = {"dtype": torch.float16, "device": settings.device}
        indices = {"dtype": torch.int32, "device": settings.device}
        self.cache = torch.empty(2, slots * pages_a_slot, PAGE_SIZE, KV_HEADS, HEAD_DIM, **floats)
        self.qkv = torch.zeros(settings.budget, HEADS + 2 * KV_HEADS, HEAD_DIM, **floats)
        self.out = torch.empty(settings.budget, HEADS, HEAD_DIM, **floats)
        self.page_table = torch.zeros(slots, pages_a_slot, **indices)
        self.seqlens_k = torch.zeros(slots, **indices)
        self.cu_seqlens = torch.zeros(slots + 1, **indices)

    def run(self) -> None:
        q, k, v = split_heads(self.qkv)
        paging = {"seqlens_k": self.seqlens_k, "page_table": self.page_table}
        tileattn.append_kv(*self.cache, k, v, cu_seqlens=self.cu_seqlens, **paging)
        tileattn.attention_paged(
            q, *self.cache, cu_seqlens_q=self.cu_seqlens, causal=True, out=self.out, **paging
        )


def captured(run: Callable[[], None]) -> Callable[[], None]:
    run()  # loads the kernels; with every slot empty it does nothing else
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


class Server:
    def __init__(self, settings: argparse.Namespace) -> None:
        self.layer = Layer(settings)
        self.run_layer = self.layer.run if settings.device == "cpu" else captured(self.layer.run)
        self.slots: list[Request | None] = [None] * settings.slots
        self.free_pages = list(range(self.layer.cache.shape[1]))

    def step(self, waiting: deque[Request]) -> None:
        for slot, request in enumerate(self.slots):
            if request is None and waiting:
                self.slots[slot] = waiting.popleft()
        rows = self.pack()
        self.run_layer()
        for slot, request in enumerate(self.slots):
            if request is not None:
                request.outputs.append(self.layer.out[rows[slot] : rows[slot + 1]].clone())
                if request.length == len(request.qkv):
                    self.free_pages += request.pages
                    self.slots[slot] = None

    def pack(self) -> list[int]:
        """Fills the layer's inputs, and returns where each slot's rows start and the last ends."""
        layer, rows = self.layer, [0]
        # Every request gets one row, and prompts share the others.
        spare_rows = len(layer.qkv) - sum(request is not None for request in self.slots)
        for slot, request in enumerate(self.slots):
            count = 0
            if request is not None:
                count = max(1, min(request.prompt_length - request.length, 1 + spare_rows))
                spare_rows -= count - 1
                layer.qkv[rows[-1] :][:count] = request.qkv[request.length :][:count]
                request.length += count
                while len(request.pages) < pages_for(request.length):
                    request.pages.append(self.free_pages.pop())
                    layer.page_table[slot, len(request.pages) - 1] = request.pages[-1]
            rows.append(rows[-1] + count)
        layer.seqlens_k.copy_(torch.tensor([r.length if r else 0 for r in self.slots]))
        layer.cu_seqlens.copy_(torch.tensor(rows))
        return rows


def random_request(settings: argparse.Namespace) -> Request:
    length = random.randint(1, settings.longest)
    qkv = torch.randn(length, HEADS + 2 * KV_HEADS, HEAD_DIM, device=settings.device)
    return Request(random.randint(1, length), qkv.half())


def read_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--longest", type=int, default=1000, help="tokens in a request")
    parser.add_argument("--budget", type=int, default=256, help="tokens in a step")
    settings = parser.parse_args()
    if settings.budget < settings.slots:
        parser.error("--budget must be at least --slots")
    if settings.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --help shows a run without one")
    return settings


def main() -> None:
    settings = read_settings()
    random.seed(0)
    torch.manual_seed(0)
    requests = [random_request(settings) for _ in range(settings.requests)]
    server, waiting, steps = Server(settings), deque(requests), 0
    while waiting or any(server.slots):
        server.step(waiting)
        steps += 1

    errors = [request.largest_error() for request in requests]
    print(f"{len(requests)} requests in {steps} steps; largest difference {max(errors):.1e}")
    # The tolerance is two float16 ULPs at the largest outputs, which are below 8.
    print("agrees with dense attention:", all(error <= 2**-7 for error in errors))


if __name__ == "__main__":
    main()
