"""Plain Python values from what users pass for them, and the refusals of other values."""

import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar

from tileattn import _loaded

_Error = TypeVar("_Error", bound=Exception)


def refusal(kind: type[_Error], *parts: str) -> _Error:
    """An error whose message is made of names of arguments and of text in turn.

    The first of its `parts` names the argument at fault. The compiled library's refusals have them
    too, so that an adapter can put in the names that its own callers know.
    """
    error = kind("".join(parts))
    error.parts = parts  # type: ignore[attr-defined]
    return error


def kind_of(value: object) -> str:
    """Its type with an article, such as "an int" or "a numpy.ndarray"."""
    name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    return f"an {name}" if name[0] in "aeio" else f"a {name}"


def wrong_type(name: str, value: object, accepted: str) -> TypeError:
    return refusal(TypeError, name, f" is {kind_of(value)}, but it must be {accepted}")


def as_bool(name: str, value: object) -> bool:
    numpy = _loaded.numpy
    if isinstance(value, bool) or (numpy and isinstance(value, numpy.bool_)):
        return bool(value)
    raise refusal(TypeError, name, f" is {reprlib.repr(value)}, but it must be True or False")


def as_probability(name: str, value: object) -> float:
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise refusal(
            TypeError, name, f" is {reprlib.repr(value)}, but it must be a number from 0 to 1"
        )
    number: Any = value
    if not 0 <= number <= 1:
        raise refusal(ValueError, name, f" is {reprlib.repr(value)}, but it must be from 0 to 1")
    return float(number)


def as_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise refusal(TypeError, name, f" is {reprlib.repr(value)}, but it must be an int")
    if abs(number := operator.index(value)) >= 2**31:
        raise refusal(
            ValueError, name, f" is {reprlib.repr(number)}, but it must be below 2^31 in size"
        )
    return number


def listed(one_or_several: object) -> list[Any]:
    if isinstance(one_or_several, Iterable) and not isinstance(one_or_several, (str, bytes)):
        return list(one_or_several)
    return [one_or_several]
