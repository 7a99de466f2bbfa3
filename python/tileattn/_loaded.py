"""Modules that the program has imported already, as attributes. Each is None until then.

Code that torch.compile traces must not read `sys.modules`. Dynamo would go through all of it, which
wakes lazy modules, such as CuPy's, and fails when those import others.
"""

import sys
from typing import Any

_NAMES = {
    "attention_bias": "torch.nn.attention.bias",
    "compiler": "torch.compiler",
    "numpy": "numpy",
    "torch": "torch",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = sys.modules.get(_NAMES[name])
    if module is not None:
        globals()[name] = module
    return module
