"""Causal, grouped-query attention on NumPy arrays. torch tensors and CuPy arrays work alike."""

import numpy as np

import tileattn

random = np.random.default_rng(0)
q = random.standard_normal((2, 256, 8, 64), np.float32)  # (batch, seq, heads, dim)
k = random.standard_normal((2, 256, 2, 64), np.float32)  # GQA: four query heads per KV head
v = random.standard_normal((2, 256, 2, 64), np.float32)

out, lse = tileattn.attention(q, k, v, causal=True, return_lse=True)
print("out", out.shape, "lse", lse.shape)

# The first query sees only the first key, so its output is the first value.
print("first row is v's:", np.allclose(out[:, 0, 0], v[:, 0, 0]))
