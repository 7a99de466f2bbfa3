"""tileattn behind PyTorch's own attention interfaces.

Importing this also offers "tileattn" to ``torch.nn.attention.activate_flash_attention_impl``.
"""

from tileattn import _optional

_optional.require(__name__, "torch")

from tileattn.torch import _flash_operators
from tileattn.torch._flex import create_block_mask, flex_attention
from tileattn.torch._routing import route_sdpa
from tileattn.torch._sdpa import scaled_dot_product_attention

__all__ = ["create_block_mask", "flex_attention", "route_sdpa", "scaled_dot_product_attention"]

_PYTORCHS_OWN = (
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_mask",
    "noop_mask",
    "or_masks",
)


def __getattr__(name: str) -> object:
    """What programs import beside ``flex_attention``. Its module takes long to load."""
    if name not in _PYTORCHS_OWN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch.nn.attention import flex_attention as pytorchs

    return getattr(pytorchs, name)


_flash_operators.register()
