"""Python scalars from what users pass for them."""

import reprlib
import sys


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def as_bool(name: str, value: object) -> bool:
    numpy = sys.modules.get("numpy")
    if isinstance(value, bool) or (numpy and isinstance(value, numpy.bool_)):
        return bool(value)
    raise TypeError(f"{name} is {reprlib.repr(value)}, but it must be True or False")
