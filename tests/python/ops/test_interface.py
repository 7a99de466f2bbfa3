"""Arguments, NumPy's oddities, imports, the command and the examples."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends import random_inputs

import tileattn

Q, K, V = random_inputs("fp32")


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q is a list"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"k": K.astype(np.float64)}, TypeError, "k has dtype float64"),
        ({"q": Q.astype(np.int32)}, TypeError, "q has dtype int32"),
        ({"v": V.astype(np.float16)}, TypeError, "v has dtype fp16"),
        ({"k": np.ma.array(K)}, TypeError, "k is a masked array"),
        ({"q": Q[0]}, ValueError, "q must have the 4 axes"),
        ({"k": K[None]}, ValueError, "k must have at most 4 axes"),
        ({"k": K[..., :8]}, ValueError, "k has shape"),
        ({"sinks": 0}, TypeError, "sinks is an int"),
        ({"mask": np.ones(1, np.int64)}, TypeError, "must be bool; pass mask != 0"),
        ({"bias": np.ones(1, bool)}, TypeError, "pass a boolean mask as mask"),
        ({"causal": 1}, TypeError, "causal is 1"),
        ({"return_lse": "yes"}, TypeError, "return_lse is 'yes'"),
        ({"deterministic": 1}, TypeError, "deterministic is 1"),
        ({"dropout": None}, TypeError, "dropout is None"),
        ({"dropout": False}, TypeError, "dropout is False"),
        ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
        ({"dropout": 2}, ValueError, "dropout is 2"),
        ({"dropout": float("nan")}, ValueError, "dropout is nan"),
        ({"scale": 1j}, TypeError, "scale is 1j"),
        ({"scale": True}, TypeError, "scale is True"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": 10**400}, ValueError, "scale is too large"),
        ({"out": np.broadcast_to(Q.copy(), Q.shape)}, ValueError, "out is read-only"),
        ({"config": 3}, TypeError, "config is 3"),
        ({"config": "volta"}, ValueError, "cannot read config 'volta'"),
        ({"config": tileattn.Config()}, ValueError, "is for dtype fp16"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    out = np.zeros_like(Q)
    with pytest.raises(error, match=message):
        tileattn.attention(**{"q": Q, "k": K, "v": V, "out": out} | change)
    assert not out.any()


def test_numpy_scalars_are_options():
    out = tileattn.attention(Q, K, V, causal=np.True_, scale=np.float32(0.5))
    np.testing.assert_array_equal(out, tileattn.attention(Q, K, V, causal=True, scale=0.5))


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def unaligned(array):
    record = np.dtype([("pad", np.uint8), ("row", array.dtype, array.shape[-1:])])
    rows = np.zeros(array.shape[:-1], record)["row"]
    rows[...] = array
    return rows


@pytest.mark.parametrize("odd", [byte_swapped, unaligned])
def test_odd_numpy_memory(odd):
    expected = tileattn.attention(Q, K, V)
    result = tileattn.attention(odd(Q), odd(K), odd(V))
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result, expected)
    out = odd(np.zeros_like(Q))
    assert tileattn.attention(Q, K, V, out=out) is out
    np.testing.assert_array_equal(out, expected)


def test_read_only_inputs():
    inputs = (np.broadcast_to(array, array.shape) for array in (Q, K, V))
    np.testing.assert_array_equal(tileattn.attention(*inputs), tileattn.attention(Q, K, V))


def test_import_and_help_load_no_framework():
    script = (
        "import pydoc, sys, tileattn; pydoc.render_doc(tileattn); "
        "print({'torch', 'cupy', 'numpy'} & set(sys.modules))"
    )
    assert python("-c", script) == "set()\n"


FLASH_ATTN = {
    "flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
}  # fmt: skip
FLASH_ATTN_3 = {
    "flash_attn_combine", "flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func",
    "flash_attn_with_kvcache", "get_scheduler_metadata",
}  # fmt: skip
PUBLIC = {
    "tileattn": {
        "BlockMask", "Config", "append_kv", "apply_rope", "attention", "attention_paged",
        "attention_varlen", "block_mask", "captured", "configs", "merge", "precompile",
        "reserve_sms", "tune", "warm_up",
    },
    "tileattn.diffusers": {"register"},
    "tileattn.distributed": {"gather", "ring_attention", "shard", "ulysses_attention"},
    "tileattn.flash_attn": FLASH_ATTN,
    "tileattn.flash_attn.bert_padding": {
        "index_first_axis", "index_first_axis_residual", "index_put_first_axis", "pad_input",
        "unpad_input", "unpad_input_for_concatenated_sequences",
    },
    "tileattn.flash_attn.flash_attn_interface": FLASH_ATTN,
    "tileattn.flash_attn.layers": set(),
    "tileattn.flash_attn.layers.rotary": {
        "RotaryEmbedding", "apply_rotary_emb", "apply_rotary_emb_func", "apply_rotary_emb_kv_",
        "apply_rotary_emb_qkv_", "apply_rotary_emb_torch", "rotate_half",
    },
    "tileattn.flash_attn_3": FLASH_ATTN_3,
    "tileattn.flash_attn_3.flash_attn_interface": FLASH_ATTN_3,
    "tileattn.torch": {
        "create_block_mask", "flex_attention", "route_sdpa", "scaled_dot_product_attention",
    },
    "tileattn.vllm": {"register"},
    "tileattn.transformers": {"register"},
}  # fmt: skip


def public_names(name):
    """Of a module and of the public modules below it."""
    module = importlib.import_module(name)
    below = {child.name for child in pkgutil.iter_modules(getattr(module, "__path__", []))}
    assert {name for name in dir(module) if name[0] != "_"} - below == set(module.__all__)
    found = {name: set(module.__all__)}
    for child in below - {"jax"}:  # these tests run without JAX
        if child[0] != "_":
            found |= public_names(f"{name}.{child}")
    return found


def test_the_public_surface():
    pytest.importorskip("torch")
    assert public_names("tileattn") == PUBLIC


WITHOUT_FRAMEWORKS = """
import inspect, pydoc, sys
import pytest
sys.modules["torch"] = sys.modules["transformers"] = sys.modules["jax"] = None
import tileattn

for name in ("distributed", "flash_attn", "flash_attn_3", "jax", "torch"):
    framework = "jax" if name == "jax" else "torch"
    advice = f"tileattn.{name} needs {framework}.*pip install {framework}"
    assert not hasattr(tileattn, name)
    with pytest.raises(AttributeError, match=advice):
        getattr(tileattn, name)
    for statement in (f"import tileattn.{name}", f"from tileattn import {name}"):
        with pytest.raises(ModuleNotFoundError, match=advice):
            exec(statement)
with pytest.raises(ModuleNotFoundError, match="pip install torch"):
    tileattn.transformers.register()
assert "attention_varlen" in pydoc.plain(pydoc.render_doc(tileattn))
assert "attention" in dict(inspect.getmembers(tileattn))

sys.modules["torch"] = sys
with pytest.raises(ModuleNotFoundError, match="pip install transformers"):
    tileattn.transformers.register()
"""


def test_a_missing_framework_is_named():
    python("-c", WITHOUT_FRAMEWORKS)


def test_a_broken_framework_is_not_called_missing(tmp_path):
    (tmp_path / "torch.py").write_text("import its_dependency")
    script = f"""
import sys, pytest, tileattn
sys.path.insert(0, {str(tmp_path)!r})
with pytest.raises(ModuleNotFoundError, match="its_dependency"):
    tileattn.torch
"""
    python("-c", script)


def test_version():
    assert python("-m", "tileattn", "--version") == f"tileattn {tileattn.__version__}\n"


@pytest.mark.parametrize("example", ["quickstart.py", "packed.py"])
def test_examples(example):
    assert python(Path(__file__).parents[3] / "examples" / example).endswith("True\n")
