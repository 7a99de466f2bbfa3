"""A traced function computes what its framework would, or is refused with the cure."""

import functools
import itertools
import math

import numpy as np
import pytest

import tileattn
from tileattn._functions.tape import Trace

torch = pytest.importorskip("torch")
F = torch.nn.functional

POSITIONS = torch.arange(-12, 12, dtype=torch.int32)
SCORES = (POSITIONS.flip(0) + 1) / 4  # with 0 and ties for rounding
NAMES = {
    "torch": torch,
    "np": np,
    "F": F,
    "math": math,
    "row": torch.tensor([3, -2, 7]),
    "grid": torch.arange(72.0).view(24, 3).sin(),
    "half": torch.tensor(0.5),
    "array": np.arange(24.0),
}
NAMES["wrapped"] = tileattn.captured(np.arange(72).reshape(24, 3))


@torch.library.custom_op("tileattn_tests::bend", mutates_args=())
def bend(x: torch.Tensor) -> torch.Tensor:
    return x.sin() * 2


def function_of(expression, **names):
    return eval(f"lambda x, p: {expression}", NAMES | names)


def through_attention(function, scores, ones):
    """With one key, a row's log-sum-exp is its score."""
    return tileattn.attention(
        scores.reshape(1, -1, 1, 1),
        ones,
        ones,
        q_offset=int(POSITIONS[0]),
        score_mod=lambda score, b, h, p, j: score + function(score, p),
        return_lse=True,
    )[1].reshape(-1)


@pytest.mark.parametrize(
    "expression",
    [
        "(p + 2) * 3 - (5 - p) + -p + +p + 7 / (p + 20)",
        "p // 5 + p % 5 * 10 + p // -5 * 100 + p % -5 + 50 // (p + 20) + 50 % (p + 20)",
        "(p / 4) // 0.75 + x % 0.75 + x**2 + 2**x + (p + 13) ** 0.5 + abs(x)",
        "(p & 5) + (p | 9) * 3 + (6 ^ p) * 7 + ~p + (p << 2) + (p >> 1) + (1 << p % 4)",
        "(p < 2) * 1 + (p <= 2) * 2 + (p > x) * 4 + (3 >= p) * 8 + (p == 1) * 16 + (x != 0) * 32",
        "p.lt(2).int() + 2 * torch.ge(p, 4) + 4 * p.ne(0).long() + 8 * torch.eq(half, x).float()",
        "p.logical_and(x) * 1 + torch.logical_or(p > 3, x < 0) * 2 + p.logical_not() * 4",
        "torch.logical_xor(p, x) + p.bool() * 2.0 + (p.long() << 33 >> 32)",
        "torch.div(p, 5, rounding_mode='trunc') + 10 * torch.div(p, -5, rounding_mode='floor')",
        "x.div(-0.75, rounding_mode='trunc') + p.div(4) + p.fmod(5) + torch.add(x, p, alpha=2)",
        "x.to(p.dtype) + p.to(x.dtype) / 2 + p.to(x.device).to(dtype=torch.bool) + p.type_as(x)",
        "x.clamp(-1.1, 1.6) + p.clamp(min=-3) + torch.clamp(p, max=2) + x.clamp_min(0.1)",
        "torch.minimum(x, half + 0.1) + torch.max(p, -p) + p.min(p * 0) + x.relu()",
        "torch.where(p > 0, x, -1.0) + x.where(p < 3, 2 * x) + x.masked_fill(p == 2, 9)",
        "x.floor() + 3 * x.ceil() + 7 * x.trunc() + 11 * x.round() + 17 * x.sign() + p.sign()",
        "x.exp() + torch.exp2(x) + x.tanh() + x.sigmoid() + torch.special.erf(x) + x.erfc()",
        "(x + 4).log() + (x + 4).log2() + (x + 4).log10() + (x + 4).sqrt() + (x + 4).rsqrt()",
        "x.sin() + x.cos() + (x / 4).tan() + x.expm1() + (x + 4).log1p() + (x + 4).reciprocal()",
        "F.gelu(x) + F.gelu(x, approximate='tanh') + F.silu(x) + F.relu(x) + x.square()",
        "F.softplus(x) + F.logsigmoid(x) + F.leaky_relu(x, 0.2) + F.elu(x)",
        "p.new_ones(()) + x.new_zeros(()) + x.new_full((), 2.5) + torch.full_like(p, 2.5)",
        "torch.where(p > 0, x, torch.finfo(x.dtype).eps) + (1 / p).isinf() + x.isnan()",
        "half * x + (half - p) + half / (x + 4) + (half > x) + torch.ops.aten.tanh(x)",
        "row[p % 3] + grid[p, 1] + grid[p][p % 3] + grid[row[p % 3], -1] + grid[..., p % 3][2]",
        "(row == p).any() + 2 * (grid[p] > 0).all(-1) + grid[p].sum() + grid[p].amax() * x",
        "torch.dot(grid[p], grid[p - 1 + (p < 0)]) + (row * (x + 0.1)).min()",
        "sum(grid[p]) * x + grid[p].mean(-1) + row.float() @ grid[p] + (grid[p] * x)[..., 1]",
        "F.embedding(p + 12, grid)[p % 3] + (grid[p] * 2).shape[0] * x",
        "torch.tanh(input=x) + x.pow(exponent=2) + torch.add(x, other=p, alpha=2)",
    ],
)
def test_an_operation_of_torch(expression):
    function, scores = function_of(expression), SCORES.clone().requires_grad_()
    actual = through_attention(function, scores, torch.ones(1, 1, 1, 1))
    expected = torch.stack([x + function(x, p) for x, p in zip(scores, POSITIONS, strict=True)])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), scores) for y in (actual, expected)))


@pytest.mark.parametrize(
    "expression",
    [
        "(x * 1e-6).log1p() * 1e6 + (x / 64).log1p() * 64 + (x.abs() * 1e30 + 1).log1p()",
        "(x * 1e-6).expm1() * 1e6 + (x / 64).expm1() * 64",
        "F.softplus(x - 18).log() + F.logsigmoid(x + 15) * 1e6",
        "p.float().fmod(0.1) * 10 + x.fmod(math.inf) + x.fmod(-0.75)",
    ],
)
def test_small_values_keep_their_digits(expression):
    test_an_operation_of_torch(expression)


class Bend(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin() * 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_detach_and_no_grad_stop_a_gradient(is_compiled):
    scores, table = inputs = SCORES.clone().requires_grad_(), SCORES.sin().requires_grad_()

    def function(x, p, bent=Bend.apply):
        with torch.no_grad():
            frozen = x * table[p]
        large = (x * 1e30).detach() * 1e-30
        return frozen * x + (x / 3).detach() * table[p] + table[p].detach() * large + bent(x)

    attend = through_attention
    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="eager")
    actual = attend(function, scores, torch.ones(1, 1, 1, 1))
    expected = scores + function(scores, POSITIONS, lambda x: x.sin() * 2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x, limit):
        context.save_for_backward(x)
        context.limit = limit
        return ((x > 0).float() * 2 - 1).detach()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return torch.where(x.abs() < context.limit, gradient, 0.0), None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x, gain):
        return x.clone()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        x, gain = context.saved_tensors
        return -gradient * gain, gradient * x


class IsLarge(Reversed):
    @staticmethod
    def forward(x, gain):
        return x * gain > 1.2


class Clipped(Bend):
    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1, 1)


@torch.library.custom_op("tileattn_tests::rounded", mutates_args=())
def rounded(x: torch.Tensor, step: float = 1.0) -> torch.Tensor:
    return (x / step).round() * step


def keep_step(ctx, inputs, output):
    _, ctx.step = inputs


rounded.register_autograd(
    lambda ctx, gradient: (gradient * ctx.step / 2, None), setup_context=keep_step
)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_custom_function_keeps_its_own_backward(is_compiled):
    scores, table = inputs = SCORES.clone().requires_grad_(), SCORES.sin().requires_grad_()

    def function(x, p):
        signs = StraightThrough.apply(x, 1.6) + 3 * StraightThrough.apply(x + 1, 0.6)
        return signs * x * IsLarge.apply(x, x) + Reversed.apply(x.sin(), table[p]) + rounded(x * 3)

    attend = through_attention
    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="eager")
    actual = attend(function, scores, torch.ones(1, 1, 1, 1))
    expected = scores + function(scores, POSITIONS)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)))


class Negating(torch.autograd.Function):
    """Its forward is any function of x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, function):
        return function(x)

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return -3 * gradient, None


@pytest.mark.parametrize("way", ["eager", "graph break", "torch.func"])
@pytest.mark.parametrize(
    "expression",
    [
        "x.half().to(x.dtype)",
        "+x",
        "x.view_as(x)",
        "torch.full_like(x, 2.0)",
        "(x / half).round()",
        "Negating.apply(x, torch.sin) * 0.5",
    ],
)
def test_any_forward_keeps_its_backward(expression, way):
    forward = functools.partial(function_of(expression, Negating=Negating), p=None)

    def loss(scores):
        ones = torch.ones(1, 1, 1, 1)
        return through_attention(lambda x, p: Negating.apply(x, forward), scores, ones).sum()

    if way == "torch.func":
        gradient = torch.func.grad(loss)(SCORES)
    else:
        scores = SCORES.clone().requires_grad_()
        run = loss if way == "eager" else torch.compile(loss, backend="eager")
        (gradient,) = torch.autograd.grad(run(scores), scores)
    assert torch.equal(gradient, torch.full_like(SCORES, -2))


def test_a_backward_that_is_not_linear_is_refused():
    scores, ones = SCORES.clone().requires_grad_(), torch.ones(1, 1, 1, 1)
    with pytest.raises(TypeError, match="Clipped, whose backward is not linear"):
        through_attention(lambda x, p: Clipped.apply(x), scores, ones)


def test_a_custom_operator_is_traced_through_its_implementation():
    actual = through_attention(lambda x, p: bend(x), SCORES, torch.ones(1, 1, 1, 1))
    torch.testing.assert_close(actual, SCORES + bend(SCORES))


@pytest.mark.parametrize(
    "expression",
    [
        "np.where(p > 0, np.exp(x), np.abs(p)) + np.clip(p, -2, 3) + np.maximum(x, 0) + np.rint(x)",
        "np.float32(2) * x + np.int64(7) % (p + 20) + np.logical_and(p > 0, np.True_)",
        "np.floor_divide(p, 5) + np.left_shift(p, 1) + np.power(x, 2) + x.astype(np.int32)",
        "wrapped[p, 2] + wrapped[p][p % 3] + wrapped[3][p % 3] + wrapped[1, 1] * wrapped[p].sum()",
    ],
)
def test_an_operation_of_numpy(expression):
    scores, ones = SCORES.numpy(), np.ones((1, 1, 1, 1), np.float32)
    plain = function_of(expression, wrapped=NAMES["wrapped"].array)
    expected = [x + plain(x, p) for x, p in zip(scores, POSITIONS.numpy(), strict=True)]
    actual = through_attention(function_of(expression), scores, ones)
    torch.testing.assert_close(actual, np.float32(expected))


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("x if p > 0 else 0", TypeError, r"branches .* where\(condition, a, b\) for `if`"),
        ("p > 0 and p < 5", TypeError, "& for `and`"),
        ("0 < p < 5", TypeError, "chained comparison"),
        ("not p", TypeError, "~ for `not`"),
        ("max(p, 3)", TypeError, r"maximum\(\) for min\(\) or max\(\)"),
        ("math.exp(x)", TypeError, "torch.exp for math.exp"),
        ("int(x)", TypeError, r"use \.int\(\)"),
        ("[1, 2][p]", TypeError, "index of a list"),
        ("array[p]", TypeError, r"tileattn\.captured\(array\)\[index\]"),
        ("wrapped[p, 0]", TypeError, "captures is a numpy.ndarray, but it must be a torch.Tensor"),
        ("torch.lgamma(x)", TypeError, "uses lgamma, which is unsupported"),
        ("torch.stack([x, x])", TypeError, "uses stack, which is unsupported"),
        ("np.arctan(x)", TypeError, "uses arctan, which is unsupported"),
        ("x.item()", AttributeError, r"uses \.item, which is unsupported"),
        ("grid[p]", TypeError, "has 3 values where it needs one"),
        ("grid * x", TypeError, r"shape \(24, 3\); index it first"),
        ("grid[p, 0, 0]", TypeError, "too many indices"),
        ("grid[p, 1:]", TypeError, "slice the array first"),
        ("grid[p, 3]", IndexError, "index 3 for an axis of size 3"),
        ("grid[p, None]", TypeError, "adds an axis"),
        ("(grid[p] * 2)[p]", TypeError, "index the array first"),
        ("(grid[p].unsqueeze(-1) == row).any()", TypeError, "second axis"),
        ("(torch.arange(2000) == p).any()", ValueError, "a row of 2000 values"),
        ("F.embedding(p, grid, max_norm=1.0)", TypeError, "index its weight"),
        ("x.round(decimals=1)", TypeError, "passes decimals= to round"),
        ("torch.tensor(p)", TypeError, "makes a tensor of it"),
        ("p in {1, 2}", TypeError, "in a set or a dict"),
        ("row[x]", TypeError, "must be an integer"),
        ("x.type(torch.LongTensor)", TypeError, "pass a dtype"),
        ("x & 1", TypeError, "takes booleans or integers"),
        ("p // 0", ValueError, "divides by the number 0"),
        ("p + 2**64", ValueError, "must fit in 64 bits"),
        ("None", TypeError, "NoneType where it needs a number"),
        ("sum(x * n for n in range(300))", ValueError, "put the numbers in one captured array"),
        ("sum(x for _ in itertools.count())", ValueError, "more than 4096 operations"),
    ],
)
def test_what_cannot_be_traced_is_named(expression, error, message):
    with pytest.raises(error, match=message) as raised:
        through_attention(
            function_of(expression, itertools=itertools), SCORES, torch.ones(1, 1, 1, 1)
        )
    assert "score_mod" in str(raised.value)


X = torch.zeros(1, 4, 1, 8)


def test_a_function_must_give_its_own_kind_of_value():
    with pytest.raises(TypeError, match="mask_mod gives int32, but it must give booleans"):
        tileattn.attention(X, X, X, mask_mod=lambda b, h, p, j: p - j)
    with pytest.raises(TypeError, match="pass a mask as mask_mod"):
        tileattn.attention(X, X, X, score_mod=lambda score, b, h, p, j: p > j)


def test_a_rebound_variable_is_seen():
    def is_kept(b, h, p, j):
        return j < count

    for count in (1, 3, torch.tensor(2)):
        _, lse = tileattn.attention(X, X, X, mask_mod=is_kept, return_lse=True)
        torch.testing.assert_close(lse, torch.full_like(lse, math.log(count)))


def test_a_value_from_another_call_is_refused():
    keys = []

    def is_kept(b, h, p, j):
        keys.append(j)
        return keys[0] <= p

    tileattn.attention(X, X, X, mask_mod=is_kept)
    with pytest.raises(TypeError, match="kept from another call"):
        tileattn.attention(X, X, X, mask_mod=is_kept)


@pytest.mark.parametrize(
    "code", ["", "score;return 1", "score;twist 0;return 1", "real 0;return 0"]
)
def test_a_damaged_trace_is_refused(code):
    with pytest.raises(ValueError, match="score_mod: its trace is malformed"):
        tileattn.attention(X, X, X, score_mod=Trace(code, [], [], []))
