"""Trains a small GPT twice from one seed: with tileattn, and with PyTorch's own attention.

The text is the source of Python's standard library, with one token per byte. Without a GPU, run:

    python train_gpt.py --device cpu --steps 30 --tokens 64 --batch 4 --width 64 --layers 1
"""

import argparse
import statistics
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import tileattn

VOCABULARY = 256
HEAD_DIM = 64
CURVE_POINTS = 10

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on (batch, tokens, heads, dim)


def with_tileattn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return tileattn.attention(q, k, v, causal=True)


def with_pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.from_heads(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, settings: argparse.Namespace, attention: Attention) -> None:
        super().__init__()
        width = settings.width
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.1 * torch.randn(settings.tokens, width))
        self.blocks = nn.Sequential(*(Block(width, attention) for _ in range(settings.layers)))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.to_logits(self.blocks(self.embedding(tokens) + self.positions))


def read_text() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray().join(file.read_bytes() for file in files)
    return torch.frombuffer(text, dtype=torch.uint8)


def train(settings: argparse.Namespace, text: Tensor, attention: Attention) -> tuple[Tensor, float]:
    """Each step's loss, and the median seconds that a step takes."""
    torch.manual_seed(0)
    model = GPT(settings, attention).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.learning_rate, fused=True)
    passages = text.unfold(0, settings.tokens + 1, 1)
    choices = torch.randint(len(passages), (settings.steps, settings.batch)).to(text.device)

    losses, seconds = [], []
    for chosen in choices:
        start = time.perf_counter()
        tokens = passages[chosen].long()
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            logits = model(tokens[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # item() waits for the GPU
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses), statistics.median(seconds)


def read_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=4096, help="in a sequence")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--width", type=int, default=384, help=f"a multiple of {HEAD_DIM}")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    settings = parser.parse_args()
    if settings.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --help shows a run without one")
    return settings


def main() -> None:
    settings = read_settings()
    text = read_text().to(settings.device)
    our_losses, our_seconds = train(settings, text, with_tileattn)
    their_losses, their_seconds = train(settings, text, with_pytorch)

    print(f"{'step':>6} {'tileattn':>9} {'PyTorch':>9}")
    for step in torch.linspace(0, settings.steps - 1, CURVE_POINTS).long().unique().tolist():
        print(f"{step + 1:6} {our_losses[step]:9.4f} {their_losses[step]:9.4f}")
    print(f"largest gap between the losses: {(our_losses - their_losses).abs().max():.5f}")
    print(
        f"a step: {our_seconds * 1e3:.2f} ms with tileattn, {their_seconds * 1e3:.2f} with PyTorch"
    )


if __name__ == "__main__":
    main()
