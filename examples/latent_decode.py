"""Decodes with a DeepSeek-shaped layer in absorbed form, and checks it against the expanded form.

The cache has one row of 576 numbers for each token: the latent, and then a rotary key that all
heads share. Expanded, each head would have a key of 192 numbers and a value of 128.
"""

import argparse

import torch

import tileattn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--heads", type=int, default=16, help="128, divided over 8 GPUs")
parser.add_argument("--prompt", type=int, default=1000, help="tokens that are in the cache")
parser.add_argument("--steps", type=int, default=20, help="tokens that are then decoded")
arguments = parser.parse_args()
device, heads, prompt = arguments.device, arguments.heads, arguments.prompt
length = prompt + arguments.steps

LATENT, ROTARY, HEAD, PAGE_SIZE = 512, 64, 128, 64
SCALE = (HEAD + ROTARY) ** -0.5  # that of the expanded heads, in both forms


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


# What the layer's projections and RoPE would give, and the weights that expand a latent.
torch.manual_seed(0)
q_plain, q_rotary = normal(1, length, heads, HEAD), normal(1, length, heads, ROTARY)
rows = normal(1, length, 1, LATENT + ROTARY)
key_weights, value_weights = normal(2, heads, HEAD, LATENT) * LATENT**-0.5


def expanded() -> torch.Tensor:
    latents, k_rotary = rows[:, :, 0, :LATENT], rows[..., LATENT:].expand(-1, -1, heads, -1)
    k = torch.cat([torch.einsum("bsl,hdl->bshd", latents, key_weights), k_rotary], dim=-1)
    v = torch.einsum("bsl,hdl->bshd", latents, value_weights)
    q = torch.cat([q_plain, q_rotary], dim=-1)
    return tileattn.attention(q[:, prompt:], k, v, causal=True, scale=SCALE)


def absorbed() -> torch.Tensor:
    """The keys' weights move to the query, and those of the values to the output."""
    pages = -(-length // PAGE_SIZE)
    cache = rows.new_empty(pages, PAGE_SIZE, 1, LATENT + ROTARY)
    table = torch.randperm(pages, dtype=torch.int32, device=device)[None]
    lengths = torch.tensor([prompt], dtype=torch.int32, device=device)
    paging = {"seqlens_k": lengths, "page_table": table}
    tileattn.append_kv(cache, None, rows[:, :prompt], None, **paging)

    outputs = []
    for position in range(prompt, length):
        new = slice(position, position + 1)
        lengths += 1
        tileattn.append_kv(cache, None, rows[:, new], None, **paging)
        q_latent = torch.einsum("bshd,hdl->bshl", q_plain[:, new], key_weights)
        q = torch.cat([q_latent, q_rotary[:, new]], dim=-1)
        out = tileattn.attention_paged(q, cache, cache[..., :LATENT], scale=SCALE, **paging)
        outputs.append(torch.einsum("bshl,hdl->bshd", out, value_weights))
    return torch.cat(outputs, dim=1)


expected = expanded().float()
difference = (absorbed() - expected).norm() / expected.norm()
print(f"cached for each token: {LATENT + ROTARY} numbers, not {heads * (2 * HEAD + ROTARY)}")
print(f"relative difference between the two forms: {difference:.4f}")
