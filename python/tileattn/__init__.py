"""Exact attention, tile by tile, on NVIDIA GPUs and on the CPU."""

import importlib
from types import ModuleType

from tileattn import _core, _dispatch, _nvrtc
from tileattn._attention import attention, attention_varlen
from tileattn._configs import configs
from tileattn._core import Config
from tileattn._merge import merge
from tileattn._paged import append_kv, attention_paged
from tileattn._precompile import precompile
from tileattn._tune import tune

__all__ = [
    "Config",
    "__version__",
    "append_kv",
    "attention",
    "attention_paged",
    "attention_varlen",
    "configs",
    "merge",
    "precompile",
    "tune",
]
__version__: str = _core.version


def __getattr__(name: str) -> ModuleType:
    """The adapters import their frameworks, and so are loaded only when they are asked for."""
    if name in ("distributed", "flash_attn", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_nvrtc.register_pip_folders()
_dispatch.register_operators_if_torch_is_loaded()
