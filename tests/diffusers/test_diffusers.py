"""The back end "tileattn" of diffusers, against its native one."""

import copy
import functools
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
from diffusers import AttentionBackendName, ContextParallelConfig, attention_backend
from diffusers.models.attention_dispatch import dispatch_attention_fn
from small_models import assert_agree, error_of, flux, padded_flux, step, wan

import tileattn.diffusers
from tileattn.diffusers import _attention

tileattn.diffusers.register()
attend = functools.partial(dispatch_attention_fn, backend="tileattn")

# With the number of their attention calls.
MODELS = [(flux, 2), (padded_flux, 2), (wan, 4)]
BATCH, HEADS, SEQ_Q, SEQ_K = 2, 4, 5, 7


@pytest.fixture
def calls():
    with mock.patch.object(_attention, "attention", wraps=tileattn.attention) as spy:
        yield spy


@pytest.mark.parametrize(("build", "count"), MODELS)
def test_a_model_matches_the_native_back_end(build, count, calls):
    model, inputs = build()
    expected = step(model, inputs)
    with attention_backend("tileattn"):
        assert_agree(step(model, inputs), expected)
    assert calls.call_count == count

    model.set_attention_backend("tileattn")
    assert_agree(step(model, inputs), expected)
    assert calls.call_count == 2 * count

    model.reset_attention_backend()
    step(model, inputs)
    assert calls.call_count == 2 * count


def test_the_padding_of_the_test_model_matters():
    assert error_of(step(*padded_flux())[0], step(*flux())[0]) > 1e-3


def test_gradient_checkpointing_recomputes_with_tileattn(calls):
    model, inputs = wan()
    expected = step(model, inputs)
    model.set_attention_backend("tileattn")
    model.enable_gradient_checkpointing()
    assert_agree(step(model, inputs), expected)
    assert calls.call_count == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("build", [flux, wan])
def test_autocast_is_about_as_exact_as_with_the_native_back_end(build, device):
    model, inputs = build()
    exact = step(model, inputs)
    model, inputs = model.to(device), {name: x.to(device) for name, x in inputs.items()}
    run = torch.autocast(device, torch.bfloat16)(model.forward)
    native = step(model, inputs, run)
    model.set_attention_backend("tileattn")
    for ours, theirs, reference in zip(step(model, inputs, run), native, exact, strict=True):
        assert error_of(ours, reference) < 2 * error_of(theirs, reference)


@pytest.mark.parametrize(("build", "count"), MODELS[1:])
def test_a_model_compiles_into_one_graph(build, count):
    model, inputs = build()
    expected = step(model, inputs)
    model.set_attention_backend("tileattn")
    targets = []

    def record(graph, examples):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(model, backend=record, fullgraph=True)
    assert_agree(step(model, inputs, compiled), expected)
    assert sum(target.startswith("tileattn.") for target in targets) == count


def draw(*, kv_batch=BATCH, kv_heads=HEADS, seq_q=SEQ_Q):
    torch.manual_seed(0)
    shapes = [(BATCH, seq_q, HEADS, 8), *2 * [(kv_batch, SEQ_K, kv_heads, 8)]]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def differentiate(function, tensors, **options):
    out = function(*tensors, **options)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)


def compare(tensors, function=attend, **options):
    expected = differentiate(dispatch_attention_fn, tensors, backend="native", **options)
    assert_agree(differentiate(function, tensors, **options), expected)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"scale": 0.7}),
        ({}, {"is_causal": True}),
        ({"seq_q": 9}, {"is_causal": True}),
        ({"kv_heads": 2}, {"enable_gqa": True}),
        ({"kv_heads": 1}, {}),
        ({"kv_batch": 1}, {}),
    ],
)
def test_options(sizes, options):
    compare(draw(**sizes), **options)


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize(
    ("seq_q", "shape"),
    [
        (SEQ_Q, (BATCH, SEQ_K)),
        (BATCH, (BATCH, SEQ_K)),
        (SEQ_Q, (1, SEQ_K)),
        (SEQ_Q, (SEQ_Q, SEQ_K)),
        (SEQ_Q, (HEADS, SEQ_Q, SEQ_K)),
        (SEQ_Q, (BATCH, 1, 1, SEQ_K)),
        (SEQ_Q, (BATCH, HEADS, SEQ_Q, SEQ_K)),
    ],
)
def test_masks(seq_q, shape, is_additive):
    tensors = draw(seq_q=seq_q)
    mask = torch.randn(shape, requires_grad=True)
    compare([*tensors, mask if is_additive else mask > -0.5])


def test_the_lse_has_the_axes_of_the_output_and_a_gradient():
    q, k, v = draw()
    out, lse = attend(q, k, v, scale=0.5, attention_kwargs={"return_lse": True})
    expected = (0.5 * torch.einsum("bqhd,bkhd->bqhk", q, k)).logsumexp(-1)
    assert torch.equal(out, attend(q, k, v, scale=0.5))
    torch.testing.assert_close(lse, expected)
    assert_agree(*(torch.autograd.grad(x.square().sum(), [q, k]) for x in (lse, expected)))


def test_dropout_is_tileattns():
    tensors = draw()
    out = attend(*tensors, dropout_p=0.5)
    assert torch.equal(out, tileattn.attention(*draw(), dropout=0.5))


def test_the_context_manager_compiles_with_dynamic_shapes():
    compiled = torch.compile(
        dispatch_attention_fn, backend="aot_eager", fullgraph=True, dynamic=True
    )
    with attention_backend("tileattn"):
        for seq_q in (5, 9):
            tensors = draw(kv_heads=2, seq_q=seq_q)
            compare([*tensors, torch.randn(BATCH, SEQ_K) > -0.5], compiled, enable_gqa=True)
        _, lse = compiled(*tensors, enable_gqa=True, attention_kwargs={"return_lse": True})
    assert lse.shape == (BATCH, 9, HEADS)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(torch.ones(BATCH, SEQ_K, dtype=torch.int64), "torch.int64"), ([True], "a list")],
)
def test_other_masks_are_refused(mask, message):
    with pytest.raises(TypeError, match=f"attn_mask is {message}"):
        attend(*draw(), mask)


@pytest.mark.parametrize(
    ("degrees", "options", "name"),
    [
        ({"ring_degree": 2}, {"attn_mask": torch.ones(BATCH, SEQ_K)}, "attn_mask"),
        ({"ring_degree": 2}, {"dropout_p": 0.1}, "dropout_p"),
        ({"ulysses_degree": 2}, {"is_causal": True}, "is_causal"),
        ({"ring_degree": 2, "ring_anything": True}, {}, "ring_anything"),
        ({"ulysses_degree": 2, "ulysses_anything": True}, {}, "ulysses_anything"),
        ({"ring_degree": 2, "ulysses_degree": 2}, {}, "ring_degree together with"),
    ],
)
def test_what_context_parallelism_lacks_is_refused(degrees, options, name):
    config = SimpleNamespace(context_parallel_config=ContextParallelConfig(**degrees))
    with pytest.raises(ValueError, match=f"does not support {name}"):
        attend(*draw(), parallel_config=config, **options)


def test_the_name_is_an_ordinary_member_however_often_it_is_registered():
    member = AttentionBackendName("tileattn")
    tileattn.diffusers.register()
    assert [name for name in AttentionBackendName if name == "tileattn"] == [member]
    assert AttentionBackendName.TILEATTN is member
    assert copy.deepcopy(member) is pickle.loads(pickle.dumps(member)) is member


def test_an_old_diffusers_is_refused(monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.35.0.dev0")
    with pytest.raises(ImportError, match=r"needs version 0\.44"):
        tileattn.diffusers.register()


def test_importing_the_adapter_loads_no_framework():
    code = "import sys, tileattn.diffusers; assert not {'torch', 'diffusers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manuals_example_holds(calls):
    page = Path(__file__).parents[2] / "docs" / "diffusers.md"
    (code,) = re.findall(r"^```\n(import .*?)^```$", page.read_text("utf-8"), re.M | re.S)
    exec(code, {})
    assert calls.called
