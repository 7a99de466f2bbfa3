"""Python scalars from what users pass for them."""

import numbers
import reprlib
import sys
from typing import Any


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def as_bool(name: str, value: object) -> bool:
    numpy = sys.modules.get("numpy")
    if isinstance(value, bool) or (numpy and isinstance(value, numpy.bool_)):
        return bool(value)
    raise TypeError(f"{name} is {reprlib.repr(value)}, but it must be True or False")


def as_probability(name: str, value: object) -> float:
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} is {reprlib.repr(value)}, but it must be a number from 0 to 1")
    number: Any = value
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {reprlib.repr(value)}, but it must be from 0 to 1")
    return float(number)
