"""Attention on JAX arrays, through XLA's foreign function interface."""

from tileattn import _optional

_optional.require(__name__, "jax")

from tileattn.jax._attention import attention
from tileattn.jax._nn import dot_product_attention

__all__ = ["attention", "dot_product_attention"]
