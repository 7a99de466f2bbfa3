"""What a function gets in place of tensors. `operations` gives these classes their methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tileattn import _loaded
from tileattn._arguments import kind_of
from tileattn._functions.custom_ops import (
    definition_of_function,
    definition_of_operator,
    result_of_operator,
    result_of_running_function,
)
from tileattn._functions.tape import Tape, is_compiling, requires_grad

# The dtypes of the core's expressions, in the order of promotion.
BOOL, INT32, INT64, FLOAT32 = KINDS = ("bool", "int32", "int64", "float32")

_LONGEST_ROW = 256  # the launch arguments hold no more indices
_OPERATIONS = "docs/programmable.md lists the operations, and a captured table can stand for others"


def kind_for(dtype: Any) -> str:
    """In which a function computes with values of a dtype of torch, NumPy or Python."""
    name = str(getattr(dtype, "__name__", getattr(dtype, "name", dtype))).removeprefix("torch.")
    if "float" in name:
        return FLOAT32
    if "int" in name:
        return INT64 if name in ("int", "int64", "uint32", "uint64") else INT32
    return name


class Traced:
    """A value for each score."""

    tape: Tape
    kind: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name = function.__name__.removeprefix("special_").removesuffix(".default")
        if function is _loaded.torch.where:
            name = "choose"
        elif name == "custom_function_call":  # an autograd.Function under torch.func
            custom, *given = arguments
            return result_of_operator(tape_of(given), definition_of_function(custom), given, {})
        elif (definition := definition_of_operator(function)) is not None:
            return result_of_operator(
                tape_among(arguments, keywords), definition, arguments, keywords
            )
        return _call(name, arguments, keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call(name, arguments, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        name = function.__name__
        return _call("choose" if name == "where" else name, arguments, keywords)

    def __cupy_override_elementwise_kernel__(
        self, ufunc: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        name = ufunc.name.removeprefix("cupy_")
        return _call("choose" if name == "where" else name, arguments, keywords)

    @property
    def dtype(self) -> Any:
        if hasattr(self.tape.like, "requires_grad"):
            return getattr(_loaded.torch, self.kind)
        return _loaded.numpy.dtype(self.kind)

    @property
    def device(self) -> Any:
        return self.tape.like.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tape":
            raise AttributeError(name)
        raise AttributeError(f"{self.tape.name} uses .{name}, which is unsupported; {_OPERATIONS}")

    def __bool__(self) -> NoReturn:
        raise self.tape.refusal(
            " branches on a traced value, which stands for all scores at once. Write & for `and` "
            "and for a chained comparison, | for `or`, ~ for `not`, where(condition, a, b) for "
            "`if`, and minimum() or maximum() for min() or max(), from torch or NumPy"
        )

    def __hash__(self) -> NoReturn:
        raise self.tape.refusal(
            " looks a traced value up in a set or a dict; index a tensor, or compare with =="
        )

    def __len__(self) -> NoReturn:
        # With a length, torch would take a row that is an index for a tuple of indices.
        raise self.tape.refusal(
            " passes a traced value to len() or makes a tensor of it; use .shape or .to(dtype)"
        )

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise self.tape.refusal(" assigns to a part of a traced value; use where or masked_fill")

    def __float__(self) -> NoReturn:
        raise self.tape.refusal(
            " passes a traced value to float() or to a function of `math`; use .float() or the "
            "function of torch or NumPy, such as torch.exp for math.exp"
        )

    def __int__(self) -> NoReturn:
        raise self.tape.refusal(" passes a traced value to int(); use .int()")

    def __index__(self) -> NoReturn:
        raise self.tape.refusal(
            " uses a traced value as a Python integer, as an index of a list or in range(); "
            "index a tensor instead, or tileattn.captured(array) for NumPy or CuPy"
        )

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self.tape.refusal(
            " indexes a NumPy or CuPy array with a traced value, or converts that to one; "
            "write tileattn.captured(array)[index], or use .astype()"
        )


class Scalar(Traced):
    """The result of an instruction."""

    shape = ()
    ndim = 0

    def __init__(self, tape: Tape, place: int, kind: str, requires_grad: bool = False) -> None:
        self.tape, self.place, self.kind, self.requires_grad = tape, place, kind, requires_grad

    def __getitem__(self, index: Any) -> Scalar:
        for part in index if isinstance(index, tuple) else (index,):
            if part is not None and part is not Ellipsis:
                raise self.tape.refusal(" indexes or unpacks a traced value, which has no axes")
        return self


class Vector(Traced):
    """Values along one axis. Each operation is repeated for each of them."""

    def __init__(self, tape: Tape, elements: list[Scalar]) -> None:
        self.tape, self.elements, self.kind = tape, elements, elements[0].kind
        self.requires_grad = any(element.requires_grad for element in elements)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.elements),)

    def __getitem__(self, index: Any) -> Scalar:
        parts = [x for x in (index if isinstance(index, tuple) else (index,)) if x is not Ellipsis]
        if len(parts) != 1 or not isinstance(parts[0], int):
            raise self.tape.refusal(
                " indexes a computed row with something other than an int; index the array first"
            )
        return self.elements[parts[0]]


class Captured:
    """An array that a mask or score function can index: see `tileattn.captured`."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        tape = tape_among(indices, {})
        if tape is not None:
            return Slice(tape, self.array, [None] * len(self.array.shape))[index]
        part = self.array[index]
        return Captured(part) if part.shape else part


class Slice(Traced):
    """A captured array with indices for some of its axes, and None for the others."""

    def __init__(self, tape: Tape, array: Any, indices: list[Scalar | None]) -> None:
        self.tape, self.array, self.indices = tape, array, indices
        self.kind = kind_for(array.dtype)
        self.requires_grad = _is_learned(tape, array)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self._open_axes())

    def __getitem__(self, index: Any) -> Any:
        axes, indices = self._open_axes(), list(self.indices)
        parts: list[Any] = []
        given = index if isinstance(index, tuple) else (index,)
        for part in given:
            if part is None:
                raise self.tape.refusal(" adds an axis to a captured array; add it beforehand")
            parts += [slice(None)] * (len(axes) - len(given) + 1) if part is Ellipsis else [part]
        if len(parts) > len(axes):
            shape = tuple(self.array.shape)
            raise self.tape.refusal(f" gives an array of shape {shape} too many indices")
        for axis, part in zip(axes, parts, strict=False):
            if (
                isinstance(part, int)
                and not -self.array.shape[axis] <= part < self.array.shape[axis]
            ):
                text = f" has the index {part} for an axis of size {self.array.shape[axis]}"
                raise self.tape.refusal(text, IndexError)
            if not isinstance(part, slice):
                indices[axis] = scalar_of(self.tape, part)
            elif part.start is not None or part.stop is not None or part.step is not None:
                raise self.tape.refusal(" mixes a slice with traced indices; slice the array first")
        known = [index for index in indices if index is not None]
        if len(known) < len(indices):
            return Slice(self.tape, self.array, indices)
        return _load(self.tape, self.array, known)

    def _open_axes(self) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if index is None]


def tape_of(operands: Sequence[Any]) -> Tape | None:
    for operand in operands:
        if isinstance(operand, Traced):
            return operand.tape
    return None


def tape_among(arguments: Sequence[Any], keywords: dict[str, Any]) -> Tape | None:
    """Also looks into tuples and lists."""
    operands: list[Any] = []
    for argument in (*arguments, *keywords.values()):
        operands += argument if isinstance(argument, (list, tuple)) else [argument]
    return tape_of(operands)


def emit(word: str, kind: str, *operands: Scalar) -> Scalar:
    tape, requires_grad = operands[0].tape, False
    for operand in operands:
        word = f"{word} {operand.place}"
        requires_grad = requires_grad or operand.requires_grad
    return _result(tape, word, kind, requires_grad)


def detached(value: Scalar) -> Scalar:
    return _result(value.tape, f"detach {value.place}", value.kind, False)


def _result(tape: Tape, instruction: str, kind: str, requires_grad: bool) -> Scalar:
    result = Scalar(tape, tape.add(instruction), kind, requires_grad and kind == FLOAT32)
    if not tape.has_gradients or kind != FLOAT32 or _loaded.torch.is_grad_enabled():
        return result
    # An autograd.Function's forward has both modes off, or under Dynamo neither.
    torch = _loaded.torch
    if is_compiling() or torch._C._is_fwd_grad_enabled():
        return detached(result) if result.requires_grad else result
    whole = result_of_running_function(tape)
    return result if whole is None else whole


def lift(tape: Tape, value: Any) -> Scalar | Vector:
    """From anything that a function may compute with."""
    if isinstance(value, (Scalar, Vector)):
        if value.tape is not tape:
            raise tape.refusal(" uses a traced value that was kept from another call")
        return value
    torch, numpy = _loaded.torch, _loaded.numpy
    if isinstance(value, bool):
        return Scalar(tape, tape.add("true" if value else "false"), BOOL)
    if isinstance(value, int):
        return Scalar(tape, tape.add_integer(value), INT32 if -(2**31) <= value < 2**31 else INT64)
    if isinstance(value, float) or (torch is not None and isinstance(value, torch.SymFloat)):
        return Scalar(tape, tape.add_real(value), FLOAT32)
    if torch is not None and isinstance(value, torch.SymInt):
        return Scalar(tape, tape.add_integer(value), INT32)
    if isinstance(value, Captured):
        value = value.array
    if not hasattr(value, "shape"):
        raise tape.refusal(f" has {kind_of(value)} where it needs a number or a traced value")
    if len(value.shape) == 0:
        is_number = numpy is not None and isinstance(value, (numpy.generic, numpy.ndarray))
        return lift(tape, value.item()) if is_number else _load(tape, value, [])
    if len(value.shape) > 1 or value.shape[0] == 0:
        raise tape.refusal(f" computes with an array of shape {tuple(value.shape)}; index it first")
    if value.shape[0] > _LONGEST_ROW:  # at once, since Dynamo would take a minute to find out
        text = f" computes with a row of {value.shape[0]} values; index it first"
        raise tape.refusal(text, ValueError)
    row = value if isinstance(value, Slice) else Slice(tape, value, [None])
    elements = [row[index] for index in range(row.shape[0])]
    return elements[0] if len(elements) == 1 else Vector(tape, elements)


def scalar_of(tape: Tape, value: Any) -> Scalar:
    lifted = lift(tape, value)
    if isinstance(lifted, Vector):
        raise tape.refusal(
            f" has {len(lifted.elements)} values where it needs one; index them, or reduce them "
            "with any(), all() or sum()"
        )
    return lifted


def _load(tape: Tape, array: Any, indices: list[Scalar]) -> Scalar:
    kind = kind_for(array.dtype)
    if kind not in KINDS:
        raise tape.refusal(f" captures an array of dtype {kind}, but it must hold real numbers")
    words = [f"load {tape.place_of(array)}", *[f"{index.place}" for index in indices]]
    return _result(tape, " ".join(words), kind, _is_learned(tape, array))


def _is_learned(tape: Tape, array: Any) -> bool:
    return tape.has_gradients and requires_grad(array)


OPERATIONS: dict[str, Callable[..., Any]] = {}


def _call(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A function of torch, NumPy or CuPy."""
    if name in OPERATIONS:
        return OPERATIONS[name](*arguments, **keywords)
    if name in vars(Traced):  # a conversion, whose refusal says more
        return getattr(arguments[0], name)()
    tape = tape_among(arguments, keywords)
    assert tape is not None
    raise tape.refusal(f" uses {name}, which is unsupported; {_OPERATIONS}")
