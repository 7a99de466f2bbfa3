"""What may be installed beside this package: the adapters' frameworks, and NVRTC."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from tileattn import _core

_ADAPTERS = (
    "diffusers",
    "distributed",
    "flash_attn",
    "flash_attn_3",
    "jax",
    "torch",
    "transformers",
)
_FRAMEWORKS = ("jax", "torch", "transformers")


def require(user: str, framework: str) -> ModuleType:
    try:
        return importlib.import_module(framework)
    except ModuleNotFoundError as error:
        if error.name != framework:  # it is installed, but broken
            raise
        raise ModuleNotFoundError(
            f"{user} needs {framework}, which is not installed; run `pip install {framework}`",
            name=framework,
        ) from None


def load_adapter(name: str) -> ModuleType:
    """The package's `__getattr__`. `hasattr` lets every error but an AttributeError through."""
    if name not in _ADAPTERS:
        raise AttributeError(f"module 'tileattn' has no attribute {name!r}")
    try:
        return importlib.import_module(f"tileattn.{name}")
    except ModuleNotFoundError as error:
        if error.name not in _FRAMEWORKS:
            raise
        # With a name of None, a traceback does not go on to suggest similar attributes.
        raise AttributeError(str(error), name=None) from None


def register_nvrtc_folders() -> None:
    """Tells the runtime where pip may have put the compiler."""
    own_folder = Path(__file__).parent.parent
    # NVIDIA's packages may be in another layer: the user's, the system's or a PYTHONPATH entry.
    layers = [Path(entry) for entry in sys.path if isinstance(entry, str) and entry]
    holders = [layer for layer in layers if os.access(layer / "nvidia", os.X_OK)]
    for folder in dict.fromkeys(folder.absolute() for folder in [own_folder, *holders]):
        _core.add_nvrtc_search_folder(os.fsencode(folder))
