"""The public signatures, the operators' schemas and the refusals follow the table of options."""

import importlib
import inspect

import numpy as np
import pytest

import tileattn
from tileattn import _core
from tileattn._ops import kernels
from tileattn._ops.call import DENSE, PACKED, PAGED, Call, name_in, named_arguments

FUNCTIONS = [
    (tileattn.attention, DENSE),
    (tileattn.attention_varlen, PACKED),
    (tileattn.attention_paged, PAGED),
]
X = np.zeros((1, 2, 1, 8), np.float32)


@pytest.mark.parametrize(("function", "kind"), FUNCTIONS)
def test_a_function_has_the_options_that_the_table_gives_it(function, kind):
    call = Call(X, X, X, kind=kind)
    taken = [option.name for option in _core.OPTIONS if option.calls & kind]
    fields = {"q", "k", "v", "return_lse", "return_max_scores", "out", *taken} - {"seed"}
    parameters = inspect.signature(function).parameters
    assert set(parameters) == {name_in(call, field) for field in fields}
    for name, default in named_arguments(call):
        if name in parameters and parameters[name].default is not inspect.Parameter.empty:
            assert parameters[name].default == default


@pytest.mark.parametrize(("function", "kind"), FUNCTIONS)
def test_each_argument_arrives_under_its_own_name(monkeypatch, function, kind):
    monkeypatch.setattr(kernels, "attention", lambda _, call: call)
    arguments = {name: X.copy() for name in inspect.signature(function).parameters}
    call = function(**arguments)
    arrived = {name: value for name, value in named_arguments(call) if value is not None}
    assert call.kind == kind
    assert all(arrived[name] is value for name, value in arguments.items())


def test_the_tensors_come_first_and_among_them_those_with_a_gradient():
    def rank(option):
        is_for_inference = option.kind == "scale" or option.name in ("key_indices", "key_starts")
        is_saved = option.elements and not is_for_inference
        return not option.has_gradient, not is_saved, option.name == "q_offset"

    assert sorted(_core.OPTIONS, key=rank) == _core.OPTIONS


def test_the_operators_keep_the_arguments_that_exported_programs_pass():
    torch = pytest.importorskip("torch")
    importlib.import_module("tileattn._ops.torch.operators")
    dense = (
        "q k v bias sinks alibi_slopes mask key_range cu_seqlens_q cu_seqlens_k seed q_offsets "
        "q_offset causal window_left window_right scale softcap dropout deterministic config "
        "max_seqlen_q max_seqlen_k "
    )
    paged = f"seqlens_k page_table cu_seqlens check batch_invariant {dense}"
    fp8 = "q_scales q_scale k_scales k_scale v_scales v_scale out_dtype "
    functions = "key_indices " + "".join(
        f"{name} {name}_integers {name}_reals {name}_arrays "
        for name in ("score_mod", "mask_mod", "block_mask")
    )
    append = (
        "k_cache v_cache k v rotary_cos rotary_sin rotary_interleaved seqlens_k page_table "
        "cu_seqlens check "
    )
    for name, required, optional in [
        ("attention", dense, f"batch_invariant {fp8}{functions}"),
        ("attention_paged", paged, fp8 + functions),
        ("append_kv", append, "slots k_scales k_scale v_scales v_scale "),
    ]:
        arguments = getattr(torch.ops.tileattn, name).default._schema.arguments
        names = "".join(f"{argument.name} " for argument in arguments)
        assert names.startswith(required + optional)
        assert all(later.has_default_value() for later in arguments[len(required.split()) :])


@pytest.mark.parametrize(
    ("k", "names"), [(X.astype(np.float16), ("k", "q")), (X.astype(np.float64), ("k",))]
)
def test_a_refusal_keeps_the_names_of_arguments_apart(k, names):
    with pytest.raises(TypeError) as raised:
        tileattn.attention(X, k, X)
    assert raised.value.parts[::2] == names
    assert "".join(raised.value.parts) == str(raised.value)
