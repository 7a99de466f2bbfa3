"""The other path by which flash-attn's functions are imported."""

from tileattn.flash_attn import *  # noqa: F403
