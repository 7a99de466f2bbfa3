"""torch.vmap and torch.func give what a loop over plain calls and torch.autograd give."""

import functools

import pytest

import tileattn
from tileattn._ops import kernels

torch = pytest.importorskip("torch")

from torch.func import grad, hessian, jacrev, jvp, vjp, vmap  # noqa: E402

COUNT, BATCH, SEQ_Q, SEQ_K, HEADS, DIM = 3, 2, 5, 7, 4, 8
MAKERS = {
    "q": lambda: torch.randn(BATCH, SEQ_Q, HEADS, DIM),
    "k": lambda: torch.randn(BATCH, SEQ_K, 2, DIM),
    "v": lambda: torch.randn(BATCH, SEQ_K, 2, 2 * DIM),
    "bias": lambda: torch.randn(HEADS, 1, SEQ_K),
    "sinks": lambda: torch.randn(HEADS),
    "table": lambda: torch.randn(HEADS, SEQ_K),
    "alibi_slopes": lambda: torch.rand(HEADS),
    "mask": lambda: torch.rand(BATCH, 1, SEQ_Q, SEQ_K) < 0.7,
    "key_range": lambda: torch.randint(3, (BATCH, 2)) + torch.tensor([0, 4]),
    "q_offset": lambda: torch.randint(3, ()),
    "offsets": lambda: torch.randint(4, (3,)) + torch.tensor([0, 3, 6]),
}
LEARNED = ("q", "k", "v", "bias", "sinks", "table")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def forwards(monkeypatch):
    """The calls that reached the forward kernels from Python."""
    seen, forward = [], kernels.forward

    def spy(framework, call, saves=False):
        seen.append(call)
        return forward(framework, call, saves)

    monkeypatch.setattr(kernels, "forward", spy)
    monkeypatch.setattr("tileattn._ops.torch.derivatives.forward", spy)
    return seen


def inputs_of(mapped, shared, device, dtype=None):
    """Those that are `mapped` have the samples along their last axis."""
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    inputs = {x: torch.stack([MAKERS[x]() for _ in range(COUNT)], -1) for x in mapped.split()}
    inputs |= {name: MAKERS[name]() for name in shared.split()}
    inputs = {name: x.to(device, dtype if name in "qkv" else None) for name, x in inputs.items()}
    return inputs, {name: -1 if name in mapped.split() else None for name in inputs}


def samples_of(inputs, dims):
    for i in range(COUNT):
        yield {name: x if dims[name] is None else x[..., i] for name, x in inputs.items()}


def attend(inputs, **options):
    options |= inputs | {"causal": True, "return_lse": True, "return_max_scores": True}
    q, k, v = (options.pop(name) for name in "qkv")
    if (table := options.pop("table", None)) is not None:
        options["score_mod"] = lambda score, b, h, p, j: score * table[h, j] + b
    if (offsets := options.pop("offsets", None)) is None:
        return tileattn.attention(q, k, v, **options)
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return tileattn.attention_varlen(*rows, offsets, offsets + 2, **options)


def loss(learned, inputs, **options):
    out, lse, _ = attend(inputs | learned, **options)
    return out.float().sin().sum() + lse.clamp(min=-9).cos().sum()


def learned_of(inputs):
    return {name: x for name, x in inputs.items() if name in LEARNED}


def by_autograd(function, inputs):
    learned = {name: x.clone().requires_grad_() for name, x in learned_of(inputs).items()}
    gradients = torch.autograd.grad(function(learned, inputs), list(learned.values()))
    return dict(zip(learned, gradients, strict=True))


def assert_close(actual, expected, device="cpu"):
    tolerance = 2e-5 if device == "cpu" else 1e-2  # of sums in another order, in fp32 and fp16
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


CASES = [  # the mapped tensors, the shared ones, and the forward calls that they take
    ("q k v", "", 1),
    ("q", "k v bias mask alibi_slopes key_range q_offset", 1),
    ("k v bias mask alibi_slopes key_range q_offset", "q", 1),
    ("q k v", "bias sinks", 1),
    ("bias sinks mask alibi_slopes", "q k v key_range q_offset", 1),
    ("sinks", "q k v bias alibi_slopes", 1),
    ("q sinks key_range", "k v", COUNT),
    ("q", "k v table", COUNT),
    ("table", "q k v", COUNT),
    ("q k v", "offsets sinks alibi_slopes q_offset", 1),
    ("k sinks", "q v offsets", 1),
    ("q offsets", "k v", COUNT),
]


@pytest.mark.parametrize(("mapped", "shared", "calls"), CASES)
def test_vmap(mapped, shared, calls, device, forwards):
    inputs, dims = inputs_of(mapped, shared, device)
    results = vmap(attend, (dims,))(inputs)
    assert len(forwards) == calls
    for i, sample in enumerate(samples_of(inputs, dims)):
        assert_close(tuple(x[i] for x in results), attend(sample), device)


@pytest.mark.parametrize(("mapped", "shared", "calls"), CASES)
def test_per_sample_gradients(mapped, shared, calls, device, forwards):
    inputs, dims = inputs_of(mapped, shared, device)
    found = vmap(grad(loss), (learned_of(dims), dims))(learned_of(inputs), inputs)
    assert len(forwards) == calls
    for i, sample in enumerate(samples_of(inputs, dims)):
        assert_close({name: x[i] for name, x in found.items()}, by_autograd(loss, sample), device)


@pytest.mark.parametrize(("mapped", "shared"), [case[:2] for case in CASES])
def test_gradients_through_vmap(mapped, shared, device):
    inputs, dims = inputs_of(mapped, shared, device)

    def total(learned, inputs):
        return vmap(loss, (learned_of(dims), dims))(learned, inputs).sum()

    def looped(learned, inputs):
        return sum(loss({}, sample) for sample in samples_of(inputs | learned, dims))

    expected = by_autograd(looped, inputs)
    assert_close(by_autograd(total, inputs), expected, device)
    assert_close(grad(total)(learned_of(inputs), inputs), expected, device)


@pytest.mark.parametrize("shared", ["", "sinks", "offsets"])
def test_what_a_16_bit_forward_saves_reaches_each_samples_backward(shared):
    inputs, dims = inputs_of("q k v", shared, "cpu", torch.bfloat16)
    function = functools.partial(loss, batch_invariant=True)
    found = vmap(grad(function), (learned_of(dims), dims))(learned_of(inputs), inputs)
    for i, sample in enumerate(samples_of(inputs, dims)):
        assert torch.equal(found["q"][i], by_autograd(function, sample)["q"])


def test_nested_vmaps_make_one_call(forwards):
    inputs, _ = inputs_of("q sinks", "k v", "cpu")
    q, sinks = inputs.pop("q"), inputs.pop("sinks")
    gradient = grad(lambda q, sinks: loss({"q": q, "sinks": sinks}, inputs), (0, 1))
    found = vmap(vmap(gradient, (None, -1)), (-1, None))(q, sinks)
    assert len(forwards) == 1
    assert_close(tuple(x[1, 2] for x in found), gradient(q[..., 1], sinks[..., 2]))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("others", ["bias sinks", "offsets"])
def test_jacobians(others, dropout, device):
    inputs, _ = inputs_of("", f"q k v {others}", device)
    learned = learned_of(inputs)

    def function(*tensors):
        torch.manual_seed(1)
        out, *_ = attend(inputs | dict(zip(learned, tensors, strict=True)), dropout=dropout)
        return out.flatten()[300::70]

    tensors = tuple(learned.values())
    expected = torch.autograd.functional.jacobian(function, tensors)
    assert_close(jacrev(function, tuple(range(len(tensors))))(*tensors), expected, device)
    out, pull_back = vjp(function, *tensors)
    rows = torch.eye(len(out), dtype=out.dtype, device=device)
    assert_close(pull_back(rows[1]), tuple(x[1] for x in expected), device)
    out = function(*[x.requires_grad_() for x in tensors])  # a forward outside any transform
    assert_close(vmap(lambda row: torch.autograd.grad(out, tensors, row))(rows), expected, device)


@pytest.mark.parametrize("shared", ["", "sinks", "offsets", "table"])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout(randomness, shared, device):
    inputs, _ = inputs_of("", f"q k v {shared}", device)

    def function(learned):
        out = attend(inputs | learned, dropout=0.5)[0].float().square().sum()
        return out, out

    mapped = vmap(lambda _: grad(function, has_aux=True)(learned_of(inputs)), randomness=randomness)
    gradients, losses = mapped(torch.empty(COUNT))
    assert len(losses.unique()) == (1 if randomness == "same" else COUNT)
    # The loss is quadratic in v, so this holds only if the backward drops what the forward did.
    assert_close((gradients["v"].float() * inputs["v"]).flatten(1).sum(1), 2 * losses, device)


def test_dropout_needs_a_choice_of_randomness():
    inputs, dims = inputs_of("q", "k v", "cpu")
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend, (dims,))(inputs, dropout=0.5)


@pytest.mark.parametrize("batch", [(), (BATCH,)], ids=["packed", "dense"])
def test_merge(batch, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    outs = torch.randn(COUNT, 2, *batch, SEQ_Q, HEADS, DIM, device=device, dtype=dtype)
    lses = torch.randn(2, *batch, HEADS, SEQ_Q, device=device)

    def function(outs, lses):
        return sum(x.float().sin().sum() for x in tileattn.merge(outs, lses))

    found = vmap(torch.func.grad_and_value(function, (0, 1)), (0, None))(outs, lses)
    for i in range(COUNT):
        parts = outs[i].clone().requires_grad_(), lses.clone().requires_grad_()
        assert_close(found[1][i], value := function(*parts), device)
        assert_close(tuple(x[i] for x in found[0]), torch.autograd.grad(value, parts), device)


def test_paged(device):
    inputs, _ = inputs_of("q", "k v", device)
    q, k, v = inputs.values()
    lengths = torch.randint(SEQ_K, (COUNT, BATCH), device=device)

    def function(q, lengths):
        return tileattn.attention_paged(q, k, v, seqlens_k=lengths)

    expected = torch.stack([function(q[..., i], lengths[i]) for i in range(COUNT)])
    assert_close(vmap(function, (-1, 0))(q, lengths), expected, device)


def test_each_sample_may_make_its_own_block_mask():
    def function(x, documents):
        mask = tileattn.block_mask(
            lambda b, h, p, j: documents[p] == documents[j], None, None, 9, 9, like=x
        )
        return tileattn.attention(x, x, x, block_mask=mask).sin().sum()

    x, documents = torch.randn(COUNT, 1, 9, 2, DIM), torch.randint(2, (COUNT, 9))
    expected = torch.stack(list(map(grad(function), x, documents)))
    assert_close(vmap(grad(function))(x, documents), expected)


def test_a_score_mod_that_reads_the_batch_index_sees_the_samples_own():
    inputs, dims = inputs_of("q", "k v", "cpu")
    function = functools.partial(attend, score_mod=lambda score, b, h, p, j: score * b)
    expected = torch.stack([function(sample)[0] for sample in samples_of(inputs, dims)])
    assert_close(vmap(function, (dims,))(inputs)[0], expected)


def test_no_grad_in_a_score_mod_holds_for_a_mapped_tensor():
    x, tables = torch.randn(1, 5, 2, DIM), torch.randn(COUNT, 5, requires_grad=True)

    def function(table):
        def score_mod(score, b, h, p, j):
            entry = table[j]
            with torch.no_grad():
                factor = 2 * entry
            return score + factor * entry

        return tileattn.attention(x, x, x, score_mod=score_mod).sin().sum()

    expected = torch.autograd.grad(sum(map(function, tables)), tables)
    assert_close(torch.autograd.grad(vmap(function)(tables).sum(), tables), expected)


def test_compiled_per_sample_gradients(device):
    inputs, dims = inputs_of("q k v", "bias sinks", device)

    def function(learned):
        out, lse, _ = attend(learned)
        return tileattn.merge([out, out.sin()], [lse, -lse])[0].float().cos().sum()

    mapped = vmap(grad(function), (dims,))
    compiled = torch.compile(mapped, fullgraph=True, backend="aot_eager")
    assert_close(compiled(inputs), mapped(inputs), device)


def test_functionalize():
    x = torch.randn(1, 5, 2, DIM)
    out = torch.func.functionalize(tileattn.attention)(x, x, x)
    assert torch.equal(out, tileattn.attention(x, x, x))


def test_no_samples_and_autocast():
    x = torch.randn(COUNT, 1, 5, 2, DIM)
    assert vmap(tileattn.attention)(x[:0], x[:0], x[:0]).shape == (0, 1, 5, 2, DIM)
    with torch.autocast("cpu"):
        out = vmap(tileattn.attention)(x, x, x)
        assert torch.equal(out[1], tileattn.attention(x[1], x[1], x[1]))
    assert out.dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["attention", "merge"])
def test_forward_mode_and_second_derivatives_are_refused(name):
    x = torch.randn(1, 3, 1, DIM)

    def function(x):
        if name == "attention":
            return tileattn.attention(x, x, x).sum()
        return tileattn.merge([x, 2 * x], torch.zeros(2, 1, 1, 3))[0].sum()

    for forward_mode in (lambda x: jvp(function, (x,), (x,)), hessian(function)):
        with pytest.raises(ValueError, match="forward-mode tangent"):
            forward_mode(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        jacrev(grad(function))(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        vmap(grad(function))(x[None].requires_grad_()).sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_would_lose_a_derivative_or_a_write_is_refused():
    x, slopes, lengths = torch.randn(1, 3, 2, DIM), torch.ones(COUNT, 2), torch.tensor([3])

    def with_slopes(slopes):
        return tileattn.attention(x, x, x, alibi_slopes=slopes).sum()

    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        grad(lambda slopes: vmap(with_slopes)(slopes).sum())(slopes)
    with pytest.raises(ValueError, match="forward-mode tangent"):
        jvp(with_slopes, (slopes[0],), (slopes[0],))
    with pytest.raises(ValueError, match="attention_paged is for inference only"):
        grad(lambda q: tileattn.attention_paged(q, x, x, seqlens_k=lengths).sum())(x)
    with pytest.raises(ValueError, match="out is given"):
        vmap(lambda q: tileattn.attention(q, x, x, out=torch.empty_like(q)))(x[None])
    with pytest.raises(TypeError, match="k has no memory of its own"):
        vmap(lambda k: tileattn.append_kv(x, None, k, None, seqlens_k=lengths))(x[None] + 1)


@pytest.mark.parametrize(
    "changes",
    [
        {"bias": torch.ones(3, 1, 1, 1)},
        {"k": torch.ones(1, SEQ_K, 2, DIM)},
        {"sinks": torch.ones(1)},
        {"offsets": torch.tensor([0, 4]), "k": torch.ones(BATCH, SEQ_K, 3, DIM)},
        {"key_range": torch.tensor([0, 3])},
        {"q": torch.ones(SEQ_Q, HEADS, DIM)},
        {"mask": [True]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_bad_sample_gets_the_message_of_a_plain_call(changes):
    inputs, dims = inputs_of("v", "q k", "cpu")
    with pytest.raises((TypeError, ValueError)) as plain:
        attend(next(samples_of(inputs, dims)) | changes)
    with pytest.raises(plain.type) as mapped:
        vmap(lambda inputs: attend(inputs | changes), (dims,))(inputs)
    assert str(mapped.value) == str(plain.value)
