"""Of flash-attn's layers, the one that other packages import."""

from tileattn.flash_attn.layers import rotary as rotary

__all__: list[str] = []
