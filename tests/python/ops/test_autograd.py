"""Gradients through torch's autograd, in eager mode."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from backends import TorchBackend, packed_inputs, random_inputs, random_upstream, seeded_attention
from features import ALL_PACKED_TRAINING_FEATURES, ALL_TRAINING_FEATURES, draw_options
from reference import judge_gradients

import tileattn
from tileattn import _core

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(params=["cpu", "cpu-views", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    device, _, through_views = request.param.partition("-")
    if through_views:
        monkeypatch.setattr("tileattn._arrays.torch_tensors.FRAMEWORK.exchange", None)
    torch.manual_seed(0)
    return TorchBackend(device)


def leaves(place, arrays):
    return [place.place(array).requires_grad_() for array in arrays]


def small_leaves(place):
    return leaves(place, random_inputs("bf16"))


def check_autograd(place, inputs, d_out, d_lse, attend=seeded_attention, **options):
    """Judges the gradients of all that can have one. A missing upstream gradient is 0."""
    placed = dict(zip("qkv", leaves(place, inputs), strict=True)) | place.place_options(options)
    sources = {
        x: placed[x].requires_grad_() for x in ("q", "k", "v", "bias", "sinks") if x in placed
    }
    results = attend(**placed, return_lse=True)
    used = [
        (x, place.place(d)) for x, d in zip(results, (d_out, d_lse), strict=True) if d is not None
    ]
    torch.autograd.backward(*zip(*used, strict=True))
    gradients = {f"d_{name}": place.download(source.grad) for name, source in sources.items()}
    if d_out is None:
        d_out = np.zeros(results[0].shape, inputs[0].dtype)
    judge_gradients(*inputs, d_out, gradients, d_lse=d_lse, **options)


@pytest.mark.parametrize("dim", [128, 125])
def test_all_features(place, dim):
    q, _, v = inputs = random_inputs("fp16", kv_heads=1, dim=dim)
    options = draw_options(ALL_TRAINING_FEATURES, *inputs)
    check_autograd(place, inputs, *random_upstream(q, v), **options)


def test_packed(place):
    inputs, packing = packed_inputs("bf16", [70, 100], [130, 66], dim=128)
    options = packing | draw_options(ALL_PACKED_TRAINING_FEATURES, *inputs, batch=2)
    check_autograd(place, inputs, *random_upstream(inputs[0], inputs[2]), **options)


def test_only_one_result_is_used(place):
    q, _, v = inputs = random_inputs("bf16")
    d_out, d_lse = random_upstream(q, v)
    check_autograd(place, inputs, d_out, None, tileattn.attention)
    check_autograd(place, inputs, None, d_lse, tileattn.attention)


def test_the_gradient_of_a_sum_over_slices_of_a_fused_tensor(place):
    inputs = random_inputs("bf16", seq_k=70)
    [fused] = leaves(place, [np.stack(inputs, axis=2)])
    tileattn.attention(*fused.unbind(2)).sum().backward()
    gradients = dict(
        zip(("d_q", "d_k", "d_v"), map(place.download, fused.grad.unbind(2)), strict=True)
    )
    judge_gradients(*inputs, np.ones_like(inputs[0]), gradients)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_only_one_input_requires_grad(place, name):
    inputs = random_inputs("fp16", dim=128)
    arrays = dict(zip("qkv", inputs, strict=True)) | draw_options(ALL_TRAINING_FEATURES, *inputs)

    def gradient_among(names):
        placed = place.place_options(arrays)
        for learned in names:
            placed[learned].requires_grad_()
        return torch.autograd.grad(seeded_attention(**placed).sum(), placed[name])[0]

    torch.testing.assert_close(gradient_among([name]), gradient_among([*"qkv", "bias", "sinks"]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_expanded_bias_of_another_dtype(place, dtype):
    inputs = small_leaves(place)
    row = torch.randn(90).half().to(place.device, dtype).requires_grad_()
    expanded = row.expand(2, 2, 70, 90)
    gradient, expected = (
        torch.autograd.grad(tileattn.attention(*inputs, bias=bias).sum(), source)[0]
        for bias, source in [(expanded, expanded), (expanded.float().contiguous(), expanded)]
    )
    assert torch.equal(gradient, expected)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
def test_merge(place, packed, stacked):
    outs = torch.randn(3, 2, 9, 4, 8, device=place.device)
    lses = 3 * torch.randn(3, 2, 4, 9, device=place.device)
    lses[0, :, :, :5] = lses[:, :, :, 0] = -torch.inf
    if packed:
        outs, lses = outs[:, 0], lses[:, 0]
    is_empty = lses == -torch.inf
    upstream = torch.randn_like(outs[0]), torch.randn_like(lses[0])

    def plain(outs, lses):
        lses = lses.masked_fill(is_empty, -1e30)
        weights = lses.softmax(0).masked_fill(is_empty, 0)
        return (weights.mT[..., None] * outs).sum(0), lses.logsumexp(0)

    exact = [x.double().requires_grad_() for x in (outs, lses)]
    parts = [outs.masked_fill(is_empty.mT[..., None], torch.nan), lses]
    parts = [x.requires_grad_() for x in parts]
    for used in (slice(2), slice(1), slice(1, 2)):
        merged = tileattn.merge(*(x if stacked else list(x) for x in parts))
        gradients, expected = (
            torch.autograd.grad(results[used], sources, upstream[used], materialize_grads=True)
            for results, sources in [(merged, parts), (plain(*exact), exact)]
        )
        torch.testing.assert_close(gradients, [x.float() for x in expected])


def test_attention_in_parts_has_the_gradients_of_the_whole(place):
    def in_parts(q, k, v, **options):
        parts = [
            tileattn.attention(q, k[:, keys], v[:, keys], q_offset=20 - keys.start, **options)
            for keys in (slice(0, 50), slice(50, 90))  # the first 30 rows see none of the second
        ]
        return tileattn.merge(*zip(*parts, strict=True))

    q, _, v = inputs = random_inputs("bf16")
    check_autograd(place, inputs, *random_upstream(q, v), in_parts, causal=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_survives_activation_checkpointing(place, reentrant):
    def block(*inputs):
        return tileattn.attention(*inputs, dropout=0.5, deterministic=True).square()

    def gradients(function):
        inputs = small_leaves(place)
        torch.manual_seed(1)
        loss = function(*inputs).sum()
        torch.rand(1, device=place.device)  # a later layer's draw
        loss.backward()
        return [tensor.grad for tensor in inputs]

    recomputed = gradients(lambda *inputs: checkpoint(block, *inputs, use_reentrant=reentrant))
    assert all(map(torch.equal, recomputed, gradients(block)))


@pytest.mark.parametrize("learns", [False, True])
def test_autocast(place, learns):
    inputs = [place.place(x).requires_grad_(learns) for x in random_inputs("fp32")]
    expected = tileattn.attention(*(tensor.bfloat16() for tensor in inputs), deterministic=True)
    with torch.autocast(place.device, torch.bfloat16):
        out = tileattn.attention(inputs[0].bfloat16(), *inputs[1:], deterministic=True)
        with pytest.raises(TypeError, match="q has dtype float64"):
            tileattn.attention(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(out, expected, rtol=0, atol=0)
    if learns:
        gradients, wanted = (torch.autograd.grad(x.sum(), inputs) for x in (out, expected))
        torch.testing.assert_close(gradients, wanted)


@pytest.mark.parametrize(
    ("argument", "setting", "expected"),
    [(None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_deterministic_follows_torch(monkeypatch, argument, setting, expected):
    seen = []
    monkeypatch.setattr("tileattn._arrays.torch_tensors.FRAMEWORK.exchange", None)
    monkeypatch.setattr(_core, "backward", lambda call, *_: seen.append(bool(call.deterministic)))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: setting)
    x = torch.ones(1, 2, 1, 8, requires_grad=True)
    tileattn.attention(x, x, x, deterministic=argument).sum().backward()
    assert seen == [expected]


def test_training_runs_no_python_per_tensor(monkeypatch):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no DLPack exchange table")
    monkeypatch.delattr("tileattn._ops.kernels.staged_forward")
    monkeypatch.delattr("tileattn._ops.kernels.staged_backward")
    q, _, v = inputs = random_inputs("fp16")
    options = draw_options(ALL_TRAINING_FEATURES, *inputs)
    check_autograd(TorchBackend("cpu"), inputs, *random_upstream(q, v), **options)


def test_a_tensor_that_changes_before_the_backward_is_noticed(place):
    mask = torch.ones(70, 90, dtype=torch.bool, device=place.device)
    out = tileattn.attention(*small_leaves(place), mask=mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("function", ["attention", "merge"])
def test_a_second_derivative_is_refused(function):
    x = torch.randn(1, 5, 2, 8, requires_grad=True)
    if function == "attention":
        out = tileattn.attention(x, x, x)
    else:
        out, _ = tileattn.merge([x, 2 * x], torch.zeros(2, 1, 2, 5))
    [plain] = torch.autograd.grad(out.sum(), x, retain_graph=True)
    [gradient] = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert torch.equal(gradient, plain)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.square().sum() + x.sum()).backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_would_lose_a_gradient_is_refused():
    x, learned = torch.ones(1, 5, 2, 8), torch.ones(1, 5, 2, 8, requires_grad=True)
    out, lse = torch.zeros_like(x), torch.zeros(1, 2, 5)
    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        tileattn.attention(x, x, x, alibi_slopes=torch.ones(2, requires_grad=True))
    with pytest.raises(ValueError, match="out is given and a tensor requires grad"):
        tileattn.attention(x, learned, x, out=out)
    assert not out.any()
    with pytest.raises(ValueError, match="out is given and a tensor requires grad"):
        tileattn.attention(x, x, x, out=learned)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.clone(), x)
        with pytest.raises(ValueError, match="v carries a forward-mode tangent"):
            tileattn.attention(learned, x, dual)
        with pytest.raises(ValueError, match=r"outs\[1\] carries a forward-mode tangent"):
            tileattn.merge([learned, dual], [lse, lse])


@pytest.mark.parametrize(
    ("flags", "largest_gap"),
    [
        ("--device cpu --steps 20 --tokens 32 --batch 2 --width 64 --layers 1", 1e-4),
        pytest.param("--steps 50 --tokens 1024 --batch 4", 0.01, marks=pytest.mark.gpu),
    ],
)
def test_the_example_trains_as_with_pytorchs_attention(monkeypatch, capsys, flags, largest_gap):
    example = Path(__file__).parents[3] / "examples" / "train_gpt.py"
    monkeypatch.setattr("sys.argv", [str(example), *flags.split()])
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +([\d.]+)", printed, re.MULTILINE)]
    assert losses[-1] < losses[0] - 0.2
    assert float(re.search(r"between the losses: (\S+)", printed)[1]) < largest_gap
