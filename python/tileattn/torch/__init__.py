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

_flash_operators.register()
