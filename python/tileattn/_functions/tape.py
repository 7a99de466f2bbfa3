"""The record of a function's operations, from which the binding builds the core's function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tileattn import _loaded
from tileattn._arguments import refusal

# Above the core's own limit, which counts neither repeated nor unused operations.
_MOST_INSTRUCTIONS = 4096
# The sets of operands in which an operation is linear. A gradient's other choice is taken for 0.
_LINEAR_IN = {
    "add": [[0, 1]],
    "subtract": [[0, 1]],
    "multiply": [[0], [1]],
    "divide": [[0]],
    "negate": [[0]],
    "float32": [[0]],
    "where": [[1], [2], [1, 2]],
}


class Trace(NamedTuple):
    """`code` has instructions between semicolons, each a word and places in a list.

    The word is one of the core's operations, a dtype to cast to, `detach` or `return`, and the
    places are those of earlier instructions. After `integer`, `real` and `load` the first place is
    in one of the lists here. Exported programs hold this text, so a word never changes its meaning.
    """

    code: str
    integers: Sequence[int]
    reals: Sequence[float]
    arrays: Sequence[Any]


class Tape:
    def __init__(self, name: str, like: Any) -> None:
        self.name = name  # of the argument
        self.like = like  # an array on the device where the function will run
        self.instructions: list[str] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.arrays: list[Any] = []
        self.has_gradients = False  # whether autograd records the call
        self.is_in_custom_function = False  # whose own backward is being traced
        self.custom_call: tuple[Any, Any] = None, None  # the last one's identity, and its result

    def add(self, instruction: str) -> int:
        place = len(self.instructions)
        if place == _MOST_INSTRUCTIONS:
            text = f" has more than {place} operations; look its values up in a captured table"
            raise self.refusal(text, ValueError)
        self.instructions.append(instruction)
        return place

    def add_integer(self, value: int) -> int:
        self.integers.append(value)
        return self.add(f"integer {len(self.integers) - 1}")

    def add_real(self, value: float) -> int:
        self.reals.append(value)
        return self.add(f"real {len(self.reals) - 1}")

    def place_of(self, array: Any) -> int:
        for place, known in enumerate(self.arrays):
            if known is array:
                return place
        self.arrays.append(array)
        return len(self.arrays) - 1

    def is_proportional(self, place: int, source: int) -> bool:
        """Whether the value at `place` is that at `source` times something independent of it."""
        scaled, dependent = {source}, {source}
        for index in range(source + 1, place + 1):
            word, inputs = _parts_of(self.instructions[index])
            factors = [n for n, x in enumerate(inputs) if x in dependent]
            if factors:
                dependent.add(index)
            if factors in _LINEAR_IN.get(word, []) and all(inputs[n] in scaled for n in factors):
                scaled.add(index)
        return place in scaled

    def finish(self, result: int) -> Trace:
        code = ";".join([*self.instructions, f"return {result}"])
        return Trace(code, self.integers, self.reals, self.arrays)

    def refusal(self, text: str, kind: type[Exception] = TypeError) -> Exception:
        # Dynamo cannot give an error its parts, and would report that in place of the message.
        return kind(self.name + text) if is_compiling() else refusal(kind, self.name, text)


def reads_index(code: str, word: str) -> bool:
    """Whether an instruction takes the index that `word` gives, such as "head"."""
    return word in _words_read(code)


# As torch.compiler.assume_constant_result would mark it, but without importing Dynamo.
reads_index._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache
def _words_read(code: str) -> set[str]:
    instructions = [_parts_of(instruction) for instruction in code.split(";")]
    return {instructions[place][0] for _, inputs in instructions for place in inputs}


def _parts_of(instruction: str) -> tuple[str, list[int]]:
    """Its word, and the places of the instructions that it takes."""
    word, *places = instruction.split()
    return word, [int(x) for x in (places[1:] if word in ("integer", "real", "load") else places)]


def requires_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def is_compiling() -> bool:
    compiler = _loaded.compiler
    return compiler is not None and bool(compiler.is_dynamo_compiling())
