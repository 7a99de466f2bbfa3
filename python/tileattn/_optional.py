"""The adapters, whose frameworks are no dependencies of this package."""

import importlib
from types import ModuleType

_ADAPTERS = ("distributed", "flash_attn", "torch", "transformers")
_FRAMEWORKS = ("torch", "transformers")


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
