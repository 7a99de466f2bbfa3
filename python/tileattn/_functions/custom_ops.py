"""Finds the Python function behind a torch.library.custom_op, which can be traced in its place."""

from __future__ import annotations

import sys
from typing import Any


class _Found:
    """Has an attribute for each operator. Dynamo cannot read torch's own weak dictionary."""


def implementation_of(function: Any) -> Any:
    """None for any other function of torch."""
    operators = sys.modules["torch"]._ops
    if not isinstance(function, (operators.OpOverload, operators.OpOverloadPacket)):
        return None
    name = _find(function)
    return getattr(_Found, name) if name else None


def _find(function: Any) -> str:
    """The name of its attribute in `_Found`, or none."""
    qualified: str = getattr(function, "overloadpacket", function)._qualified_op_name
    custom = sys.modules["torch"]._library.custom_ops.OPDEFS.get(qualified)
    if custom is None:
        return ""
    name = qualified.replace("::", "__")
    setattr(_Found, name, custom._init_fn)
    return name


# As torch.compiler.assume_constant_result would mark it, but without importing Dynamo.
_find._dynamo_marked_constant = True  # type: ignore[attr-defined]
