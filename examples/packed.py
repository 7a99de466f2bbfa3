"""Sequences of different lengths, packed or padded, with a sliding window and a softcap."""

import numpy as np

import tileattn

lengths = np.array([100, 3, 256])
q, k, v = np.random.default_rng(0).standard_normal((3, len(lengths), 256, 4, 64), np.float32)

# Padded: key_range hides each sequence's padding.
key_range = np.stack([np.zeros_like(lengths), lengths], axis=1)
padded = tileattn.attention(q, k, v, window=(31, 0), softcap=30, key_range=key_range)

# Packed: no memory or time goes to padding. Shapes are (total, heads, dim).
is_token = np.arange(256) < lengths[:, None]
cu_seqlens = np.concatenate([[0], lengths.cumsum()])
packed = tileattn.attention_varlen(
    q[is_token], k[is_token], v[is_token], cu_seqlens, cu_seqlens, window=(31, 0), softcap=30
)

print("both agree:", np.allclose(packed, padded[is_token], atol=1e-5))
