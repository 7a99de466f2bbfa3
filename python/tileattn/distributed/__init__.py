"""Attention over a sequence that is sharded over the ranks of a torch.distributed group."""

from tileattn import _optional

_optional.require(__name__, "torch")

from tileattn.distributed._attention import ring_attention, ulysses_attention
from tileattn.distributed._sharding import gather, shard

__all__ = ["gather", "ring_attention", "shard", "ulysses_attention"]
