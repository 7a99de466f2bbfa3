"""The operators, methods and functions of torch and NumPy, in terms of the core's operations."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from tileattn._functions.values import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    KINDS,
    OPERATIONS,
    Captured,
    Scalar,
    Slice,
    Traced,
    Vector,
    detached,
    emit,
    kind_for,
    lift,
    scalar_of,
    tape_among,
    tape_of,
)

Operation = Callable[..., Any]

# What torch and NumPy call operands, in their order.
_OPERAND_NAMES = ("input", "condition", "other", "exponent", "a_min", "a_max")


def _named(names: str) -> Callable[[Operation], Operation]:
    """Offers a function under these names, as a method and as a function of the frameworks."""

    def offer(function: Operation) -> Operation:
        for name in names.split():
            OPERATIONS[name] = function if name.startswith("__") else _with_keywords(name, function)
            setattr(Traced, name, OPERATIONS[name])
        return function

    return offer


def _with_keywords(name: str, function: Operation) -> Operation:
    """Takes operands by keyword too, and names a keyword that `function` lacks."""
    specification = inspect.getfullargspec(function)
    known = (*specification.args, *specification.kwonlyargs, *_OPERAND_NAMES)
    takes_any = specification.varkw is not None

    def call(*arguments: Any, **keywords: Any) -> Any:
        if not keywords:
            return function(*arguments)
        for key in keywords:
            if key not in known and not takes_any:
                tape = tape_among(arguments, keywords)
                assert tape is not None
                raise tape.refusal(f" passes {key}= to {name}, which is unsupported")
        operands = [keywords.pop(key) for key in _OPERAND_NAMES if key in keywords]
        return function(*arguments, *operands, **keywords)

    return call


def _binary(operator: str, names: str, function: Operation) -> None:
    """`operator` is the middle of a special method's name."""
    _named(f"__{operator}__ __i{operator}__ {names}")(function)
    _named(f"__r{operator}__")(lambda a, b: function(b, a))


def _each(function: Operation, *operands: Any) -> Any:
    """Applies a function of Scalars to any operands, of which at least one is traced."""
    tape = tape_of(operands)
    assert tape is not None
    values = [lift(tape, operand) for operand in operands]
    lengths = [len(value.elements) for value in values if isinstance(value, Vector)]
    if not lengths:
        return function(*values)
    if min(lengths) != max(lengths):
        raise tape.refusal(f" combines rows of {min(lengths)} and {max(lengths)} values")
    columns = [x.elements if isinstance(x, Vector) else [x] * lengths[0] for x in values]
    return Vector(tape, [function(*row) for row in zip(*columns, strict=True)])


def _elementwise(function: Operation) -> Operation:
    return lambda *operands: _each(function, *operands)


def _promoted(least: str, *operands: Scalar) -> str:
    for operand in operands:
        if KINDS.index(operand.kind) > KINDS.index(least):
            least = operand.kind
    return least


def _core(word: str, least: str) -> Operation:
    """An operation of the core whose result has the operands' dtype, or else `least`."""
    return _elementwise(lambda *operands: emit(word, _promoted(least, *operands), *operands))


def _comparison(word: str) -> Operation:
    return _elementwise(lambda a, b: emit(word, BOOL, a, b))


def cast(value: Any, kind: str) -> Any:
    return _each(lambda x: x if x.kind == kind else emit(kind, kind, x), value)


# Arithmetic

_plus, _minus, _times = _core("add", BOOL), _core("subtract", INT32), _core("multiply", BOOL)
_over, _floor_over = _core("divide", FLOAT32), _core("floor_divide", INT32)
_minimum, _maximum = _core("minimum", BOOL), _core("maximum", BOOL)
_less, _less_equal, _equal = _comparison("less"), _comparison("less_equal"), _comparison("equal")
_choose = _elementwise(lambda test, a, b: emit("where", _promoted(BOOL, a, b), test, a, b))


def _add(a: Any, b: Any, *, alpha: Any = None) -> Any:
    return _plus(a, b if alpha is None else b * alpha)


def _subtract(a: Any, b: Any, *, alpha: Any = None) -> Any:
    return _minus(a, b if alpha is None else b * alpha)


def _truncated_quotient(a: Any, b: Any) -> Any:
    if _promoted(INT32, a, b) == FLOAT32:
        return (a / b).trunc()
    size = abs(a) // abs(b)
    return _choose((a < 0) ^ (b < 0), -size, size)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _over(a, b)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode is {rounding_mode!r}, but it must be 'floor' or 'trunc'")
    return _floor_over(a, b) if rounding_mode == "floor" else _each(_truncated_quotient, a, b)


@_named("fmod")
@_elementwise
def _fmod(a: Any, b: Any) -> Any:
    """From the exact remainder, since a rounded quotient may be off by one."""
    size = _choose(a < 0, -a, a) % abs(b)
    return _choose(a < 0, -size, size)


_binary("add", "add", _add)
_binary("sub", "sub subtract", _subtract)
_binary("mul", "mul multiply", _times)
_binary("truediv", "__div__ div divide true_divide", _divide)
_binary("floordiv", "floor_divide", _floor_over)
_binary("mod", "remainder mod", _core("remainder", INT32))
_binary("pow", "pow power", _core("power", INT32))
_binary("and", "bitwise_and", _core("bit_and", BOOL))
_binary("or", "bitwise_or", _core("bit_or", BOOL))
_binary("xor", "bitwise_xor", _core("bit_xor", BOOL))
_binary("lshift", "bitwise_left_shift left_shift", _core("shift_left", INT32))
_binary("rshift", "bitwise_right_shift right_shift", _core("shift_right", INT32))
_binary("divmod", "divmod", lambda a, b: (a // b, a % b))
_named("__rdiv__")(lambda a, b: _over(b, a))
_named("__neg__ neg negative")(_core("negate", INT32))
_named("__abs__ abs absolute fabs")(_core("abs", INT32))
_invert = _named("__invert__ bitwise_not invert")(_core("invert", BOOL))  # Dynamo cannot trace ~
_named("minimum")(_minimum)
_named("maximum")(_maximum)
_named("square")(lambda x: x**2)
_named("reciprocal")(lambda x: 1 / x)
_named("sign")(_elementwise(lambda x: cast(cast(x > 0, INT32) - cast(x < 0, INT32), x.kind)))

# Comparisons and choices

_named("__lt__ lt less")(_less)
_named("__le__ le less_equal")(_less_equal)
_named("__gt__ gt greater")(lambda a, b: _less(b, a))
_named("__ge__ ge greater_equal")(lambda a, b: _less_equal(b, a))
_named("__eq__ eq equal")(_equal)
_named("__ne__ ne not_equal")(lambda a, b: _invert(_equal(a, b)))
_named("logical_and")(_elementwise(lambda a, b: cast(a, BOOL) & cast(b, BOOL)))
_named("logical_or")(_elementwise(lambda a, b: cast(a, BOOL) | cast(b, BOOL)))
_named("logical_xor")(_elementwise(lambda a, b: cast(a, BOOL) ^ cast(b, BOOL)))
_named("logical_not")(lambda x: _invert(cast(x, BOOL)))
_named("isnan")(lambda x: _invert(_equal(x, x)))
_named("isinf")(lambda x: _equal(abs(x), math.inf))
_named("isfinite")(lambda x: _less(abs(x), math.inf))
_named("where")(lambda x, condition, other: _choose(condition, x, other))  # the method
_named("masked_fill")(lambda x, mask, value: _choose(mask, value, x))
OPERATIONS["choose"] = lambda condition, input, other: _choose(condition, input, other)
OPERATIONS["__getitem__"] = lambda x, index: (
    Captured(x)[index] if tape_of([x]) is None else x[index]
)


@_named("clamp clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is not None and max is not None:
        return _each(lambda y, least, most: _minimum(_maximum(y, least), most), x, min, max)
    if min is not None:
        return _maximum(x, min)
    return x if max is None else _minimum(x, max)


_named("clamp_min")(lambda x, min: _clamp(x, min))
_named("clamp_max")(lambda x, max: _clamp(x, None, max))

# Functions of floats

for _word in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"):
    _named(_word)(_core(_word, FLOAT32))
_named("floor")(_core("floor", BOOL))
_named("ceil")(_core("ceil", BOOL))
_named("trunc fix")(lambda x: _choose(x < 0, x.ceil(), x.floor()))
_named("expit")(lambda x: x.sigmoid())
_named("rsqrt")(lambda x: 1 / x.sqrt())
_named("log10")(lambda x: x.log2() * math.log10(2))
_named("log1p")(lambda x: _near_zero(x, (-1 / 2, 1 / 3, -1 / 4), (1 + x).log()))
_named("expm1")(lambda x: _near_zero(x, (1 / 2, 1 / 6, 1 / 24), x.exp() - 1))
_named("erfc")(lambda x: 1 - x.erf())
_named("tan")(lambda x: x.sin() / x.cos())
_named("relu")(lambda x, inplace=False: _choose(x <= 0, 0, x))
_named("silu")(lambda x, inplace=False: x * x.sigmoid())
_named("log_sigmoid")(lambda x: -_softplus(-x))


def _near_zero(x: Any, series: tuple[float, float, float], elsewhere: Any) -> Any:
    """Where a sum with 1 would lose the digits of x, these coefficients of x², x³ and x⁴ serve."""
    is_small = abs(x) < 1 / 32
    y = _choose(is_small, x, 0)  # an overflow would reach the derivative
    return _choose(is_small, y + y * y * (series[0] + y * (series[1] + y * series[2])), elsewhere)


@_named("__round__ round rint")
@_elementwise
def _round(x: Any) -> Any:
    """Ties go to the even integer."""
    if x.kind != FLOAT32:
        return x
    below = x.floor()
    rest = x - below
    return below + ((rest > 0.5) | ((rest == 0.5) & (below % 2 == 1)))


@_named("leaky_relu")
def _leaky_relu(x: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return _choose(x > 0, x, x * negative_slope)


@_named("elu")
def _elu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _choose(x > 0, x, alpha * _choose(x > 0, 0, x).expm1())


@_named("softplus")
def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x * beta
    return _choose(
        _less(threshold, scaled), x, _clamp(scaled, None, threshold).exp().log1p() / beta
    )


@_named("gelu")
def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


# Casts and constants


def _copy(x: Any) -> Any:
    """It has an instruction, by which an autograd.Function that only copies is noticed."""
    return emit(FLOAT32, FLOAT32, x) if isinstance(x, Scalar) and x.kind == FLOAT32 else x


@_named("to type astype type_as")
def _to(x: Any, *targets: Any, dtype: Any = None, **_: Any) -> Any:
    """A target is a dtype, an array that has one, or a device, which changes nothing."""
    for target in targets if dtype is None else (dtype,):
        if "Tensor" in (target if isinstance(target, str) else getattr(target, "__name__", "")):
            raise x.tape.refusal(" casts to a type of tensor; pass a dtype, such as torch.int64")
        kind = kind_for(target if isinstance(target, type) else getattr(target, "dtype", target))
        if kind in KINDS:
            return _copy(cast(x, kind))
        if "complex" in kind:
            raise x.tape.refusal(f" casts to {kind}, but a function has real numbers only")
    return _copy(x)


@_named("detach")
def _detach(x: Any) -> Any:
    if isinstance(x, Slice):
        return Slice(x.tape, x.array.detach(), x.indices)
    return _each(detached, x)


@_named("full_like")
def _full_like(x: Any, fill_value: Any, dtype: Any = None, **_: Any) -> Any:
    kind = scalar_of(x.tape, x).kind if dtype is None else kind_for(dtype)
    return _copy(cast(lift(x.tape, fill_value), kind))


@_named("new_full")
def _new_full(x: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if size not in ((), [], (1,), [1], 1):
        raise x.tape.refusal(f" makes a tensor of size {size}, but its values have no axes")
    return _full_like(x, fill_value, **keywords)


_named("bool")(lambda x: cast(x, BOOL))
_named("int short")(lambda x: cast(x, INT32))
_named("long")(lambda x: cast(x, INT64))
_named("float double half bfloat16")(lambda x: _copy(cast(x, FLOAT32)))
_named("ones_like")(lambda x, **keywords: _full_like(x, 1, **keywords))
_named("zeros_like")(lambda x, **keywords: _full_like(x, 0, **keywords))
_named("new_ones")(lambda x, size, **keywords: _new_full(x, size, 1, **keywords))
_named("new_zeros")(lambda x, size, **keywords: _new_full(x, size, 0, **keywords))
_named("new_tensor")(_full_like)
_named("__pos__ positive clone contiguous view_as")(lambda x, *_, **__: _copy(x))

# Captured rows

_named("squeeze")(lambda x, dim=None: lift(x.tape, x))


@_named("unsqueeze")
def _unsqueeze(x: Any, dim: int) -> Any:
    if isinstance(lift(x.tape, x), Vector):
        raise x.tape.refusal(" gives a row a second axis with unsqueeze; loop over its values")
    return x


@_named("embedding")
def _embedding(
    index: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    changes_gradient = padding_idx is not None or scale_grad_by_freq or sparse
    if max_norm is not None or (changes_gradient and weight.requires_grad):
        raise index.tape.refusal(
            " uses an embedding with padding_idx, max_norm, scale_grad_by_freq or sparse; "
            "index its weight instead"
        )
    return OPERATIONS["__getitem__"](weight, index)


def _values_of(x: Any) -> list[Scalar]:
    row = lift(x.tape, x)
    return row.elements if isinstance(row, Vector) else [row]


def _reduction(combine: Operation, prepare: Operation) -> Operation:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Any:
        values = _values_of(prepare(x))
        while len(values) > 1:  # in pairs, because the core limits an expression's depth
            pairs = [combine(values[i - 1], values[i]) for i in range(1, len(values), 2)]
            values = pairs + values[2 * len(pairs) :]
        return values[0]

    return reduce


def _extreme(combine: Operation, reduce: Operation) -> Operation:
    """torch.max(a, b) is elementwise, but torch.max(a, 0) would also give an index."""

    def extreme(x: Any, other: Any = None) -> Any:
        if isinstance(other, int):
            raise x.tape.refusal(" uses min or max along an axis; use amin, amax or clamp")
        return reduce(x) if other is None else combine(x, other)

    return extreme


_named("any")(_reduction(_maximum, lambda x: cast(x, BOOL)))
_named("all")(_reduction(_minimum, lambda x: cast(x, BOOL)))
_sum = _named("sum")(_reduction(_plus, _elementwise(lambda x: cast(x, _promoted(INT32, x)))))
_named("min")(_extreme(_minimum, _named("amin")(_reduction(_minimum, lambda x: x))))
_named("max")(_extreme(_maximum, _named("amax")(_reduction(_maximum, lambda x: x))))
_named("mean")(lambda x, dim=None, keepdim=False, axis=None: _sum(x) / (x.shape or (1,))[0])
_binary("matmul", "matmul dot", lambda a, b: _sum(_times(a, b)))
_named("__iter__")(lambda x: iter(_values_of(x)))
