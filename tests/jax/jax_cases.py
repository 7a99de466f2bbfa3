"""Seeded inputs and comparisons for the tests of tileattn.jax."""

import jax
import jax.numpy as jnp
import numpy as np

# A few roundings, as a fraction of the largest entry or of 1.
TOLERANCES = {"float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}


class Place:
    def __init__(self, devices):
        self.devices = devices
        self.is_gpu = devices[0].platform != "cpu"
        self.dtypes = ["float16", "bfloat16"] + ([] if self.is_gpu else ["float32"])
        self.dtype = "float16" if self.is_gpu else "float32"
        self.seed(0)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape, dtype=None):
        return jnp.asarray(self.rng.standard_normal(shape).astype(jnp.dtype(dtype or self.dtype)))

    def qkv(self, *lead, seq_q=9, seq_k=13, heads=4, kv_heads=2, dim=16, dim_v=None):
        return (
            self.normal(*lead, seq_q, heads, dim),
            self.normal(*lead, seq_k, kv_heads, dim),
            self.normal(*lead, seq_k, kv_heads, dim_v or dim),
        )

    def assert_close(self, got, expected):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            mine, theirs = np.asarray(mine).astype(float), np.asarray(theirs).astype(float)
            assert mine.shape == theirs.shape
            size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(
                mine, theirs, rtol=0, atol=TOLERANCES[self.dtype] * size, equal_nan=False
            )


def loss_of(results):
    """A number to which each entry of each result matters differently."""
    return sum(jnp.sin(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(results))
