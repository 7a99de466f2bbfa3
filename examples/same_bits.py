"""A training forward and token-by-token decoding give the same bits, as on-policy RL needs."""

import argparse

import torch

import tileattn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--prompt", type=int, default=2000, help="tokens that are prefilled")
parser.add_argument("--steps", type=int, default=100, help="tokens that are then decoded")
arguments = parser.parse_args()
prompt, length = arguments.prompt, arguments.prompt + arguments.steps
PAGE_SIZE, CHUNK = 16, 700

device = arguments.device
torch.manual_seed(0)
q = torch.randn(1, length, 8, 128, dtype=torch.bfloat16, device=device)
k, v = torch.randn(2, 1, length, 2, 128, dtype=torch.bfloat16, device=device)


def sample(batch_invariant: bool) -> torch.Tensor:
    """Prefills the prompt in chunks, and then decodes, on a cache of shuffled pages."""
    pages = -(-length // PAGE_SIZE)
    table = torch.randperm(pages, dtype=torch.int32, device=device)[None]
    caches = torch.empty(2, pages, PAGE_SIZE, 2, 128, dtype=torch.bfloat16, device=device).unbind()
    outputs = []
    starts = [*range(0, prompt, CHUNK), *range(prompt, length)]
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        new = slice(start, end)
        lengths = torch.tensor([end], dtype=torch.int32, device=device)
        tileattn.append_kv(*caches, k[:, new], v[:, new], seqlens_k=lengths, page_table=table)
        outputs.append(
            tileattn.attention_paged(
                q[:, new], *caches, seqlens_k=lengths, page_table=table, causal=True,
                batch_invariant=batch_invariant,
            )
        )  # fmt: skip
    return torch.cat(outputs, dim=1)


for batch_invariant in (False, True):
    leaf = q.clone().requires_grad_()
    trained = tileattn.attention(leaf, k, v, causal=True, batch_invariant=batch_invariant)
    different = (trained != sample(batch_invariant)).count_nonzero()
    print(f"batch_invariant={batch_invariant}: {different} of {trained.numel()} outputs differ")
