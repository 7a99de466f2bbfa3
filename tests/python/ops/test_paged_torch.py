"""The calls on a KV cache, with PyTorch's gradients, versions and tracers."""

import runpy
from pathlib import Path

import pytest
from caches import random_cache, random_queries

import tileattn
from tileattn._ops.call import PAGED, Call

torch = pytest.importorskip("torch")

from tileattn._ops.torch import operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def step_arguments(place):
    cache = random_cache([40, 19])
    q, _ = random_queries(cache, 2)
    arrays = {"q": q, "k_cache": cache.k, "v_cache": cache.v, "k": q[:, :, :2], "v": q[:, :, 2:4]}
    placed = place.place_options(arrays | cache.paging)
    return {name: tensor.nan_to_num() for name, tensor in placed.items()}


def step(q, k_cache, v_cache, k, v, **paging):
    tileattn.append_kv(k_cache, v_cache, k, v, **paging)
    return tileattn.attention_paged(q, k_cache, v_cache, window=(30, 0), return_lse=True, **paging)


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "k", "v"])
def test_tensors_that_require_grad_need_gradients_off(place, name):
    arguments = step_arguments(place)
    expected = step(**arguments)
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires grad, but .* is for inference only"):
        step(**arguments)
    with torch.no_grad():
        torch.testing.assert_close(step(**arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_copied", [False, True])
def test_what_is_written_gets_a_new_version(place, is_copied):
    arguments = step_arguments(place)
    q, k, v = (arguments.pop(name) for name in "qkv")
    if is_copied:
        q, k = (x.repeat_interleave(2, dim=-1)[..., ::2] for x in (q, k))
    written = arguments["k_cache"], arguments["v_cache"], torch.empty_like(q)
    before = [tensor._version for tensor in written]
    tileattn.append_kv(k=k, v=v, **arguments)
    tileattn.attention_paged(q, out=written[-1], **arguments)
    assert all(tensor._version > old for tensor, old in zip(written, before, strict=True))


def test_caches_from_inference_mode_are_read_only_outside_it(place):
    with torch.inference_mode():
        arguments = step_arguments(place)
        step(**arguments)
    with pytest.raises(ValueError, match="k_cache is an inference tensor"):
        step(**arguments)


def test_autocast_has_no_effect(place):
    arguments = step_arguments(place)
    with torch.autocast(place.device, torch.float16):
        results = step(**arguments)
    torch.testing.assert_close(results, step(**arguments), rtol=0, atol=0)


def test_a_step_compiles_into_one_graph(place):
    traced, eager = step_arguments(place), step_arguments(place)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**traced), step(**eager), rtol=0, atol=0)
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


def test_the_operators_pass_opcheck(place):
    q, k_cache, v_cache, k, v, seqlens_k, page_table = step_arguments(place).values()
    paging = seqlens_k, page_table, None, False
    call = Call(q, k_cache, v_cache, kind=PAGED, seqlens_k=seqlens_k, page_table=page_table)
    for operator, arguments in [
        (torch.ops.tileattn.append_kv, (k_cache, v_cache, k, v, None, None, False, *paging)),
        (torch.ops.tileattn.attention_paged, operators.arguments_of(call)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_the_example_agrees_with_dense_attention(place, monkeypatch, capsys):
    example = Path(__file__).parents[3] / "examples" / "continuous_batching.py"
    small = "--device cpu --requests 10 --slots 3 --longest 60 --budget 24"
    flags = small.split() if place.device == "cpu" else []
    monkeypatch.setattr("sys.argv", [str(example), *flags])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.endswith("True\n")
