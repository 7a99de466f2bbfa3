import copy
import os
import pickle
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from backends import random_inputs

from tileattn import Config, _core

BASE = Config(d_head=32, B_r=128, eager_load_blocks=False, Q_mma_load_K_tiles=2)
FLIPS = {
    "dtype": "bf16",
    "d_head": 64,
    "B_r": 64,
    "B_c": 32,
    "n_warps": 8,
    "async_copy": False,
    "eager_load_blocks": True,
    "swizzled": False,
    "Q_mma_load_K_tiles": 0,
    "K_mma_load_K_tiles": 4,
    "V_mma_load_K_tiles": 0,
    "mma_double_buffer_loads": True,
    "optimized_softmax": False,
}


def unflipped(field):
    # K's count can change alone only while Q's is 0.
    return BASE.replace(Q_mma_load_K_tiles=0) if field == "K_mma_load_K_tiles" else BASE


def flipped(field):
    return unflipped(field).replace(**{field: FLIPS[field]})


def text_section(elf):
    """The instructions of the only kernel in a cubin."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count = struct.unpack_from("<HH", elf, 0x3A)
    sections = [struct.unpack_from("<8xQ8xQQ", elf, table + i * entry_size) for i in range(count)]
    executable = 4
    (code,) = (elf[start : start + size] for flags, start, size in sections if flags & executable)
    return code


def machine_code(config):
    shape = _core.Shape(config.dtype, 1, 256, 256, 1, 1, config.d_head, False)
    return text_section(_core.inspect(config, shape, _core.Gpu.known("A100")).cubin)


def test_defaults():
    short = "(FP16, 128, 64, 64, 4): async+eager+swizzled+load_0_2_2_tiles+opt_softmax"
    assert (str(Config()), Config().family) == (short, "ampere")


@pytest.mark.parametrize("field", FLIPS)
def test_each_field_survives_every_round_trip(field):
    config = flipped(field)
    assert getattr(config, field) == FLIPS[field] != getattr(BASE, field)
    assert config != BASE
    pickled = pickle.loads(pickle.dumps(config))
    parsed = map(Config.parse, (str(config), repr(config), config.to_cpp()))
    assert {*parsed, eval(repr(config)), copy.deepcopy(config), pickled} == {config}


def test_each_field_changes_the_machine_code():
    assert list(FLIPS) == [name for name in _core.field_names() if hasattr(Config(), name)]
    configs = list({*map(unflipped, FLIPS), *map(flipped, FLIPS)})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        code = dict(zip(configs, pool.map(machine_code, configs), strict=True))
    assert [field for field in FLIPS if code[flipped(field)] == code[unflipped(field)]] == []


@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
def test_the_cpp_literal_compiles_to_the_same_values():
    program = '#include "tileattn/ampere_config.hpp"\nusing enum tileattn::DType;\n'
    for field, value in FLIPS.items():
        program += f"static_assert({flipped(field).to_cpp()}.{field} == {str(value).lower()});\n"
    headers = Path(__file__).parents[3] / "include"
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{headers}", "-xc++", "-"]
    result = subprocess.run(command, input=program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("config", ["ampere", str(Config())])
def test_config_as_text(backend, config):
    backend.check(*random_inputs("fp16", dim=128), config=config)


def test_config_must_fit_the_inputs(backend):
    with pytest.raises(ValueError, match="needs d_head 64"):
        backend.check(*random_inputs("fp16", dim=59), config=Config())


def test_spellings_of_dtype():
    for spelling in ("FP16", "Float16", np.float16, np.dtype("float16")):
        assert Config(dtype=spelling).dtype == "fp16"
    for spelling in ("bf16", "BFloat16", ml_dtypes.bfloat16):
        assert Config(dtype=spelling).dtype == "bf16"
    for spelling in ("E4M3", "fp8"):
        assert Config.parse(f"hopper ({spelling}, 128, 128, 128): 2_stages").dtype == "e4m3"


@pytest.mark.parametrize("name", ["B_r", "family", "anything"])
def test_immutable(name):
    with pytest.raises(AttributeError):
        setattr(Config(), name, 128)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"warps": 4}, TypeError, "no field 'warps'"),
        ({"B_r": 64.0}, TypeError, "B_r is 64.0"),
        ({"B_r": 2**40}, ValueError, "B_r is 1099511627776"),
        ({"swizzled": 1}, TypeError, "swizzled is 1"),
        ({"dtype": "fp32"}, ValueError, "dtype is 'fp32'"),
        ({"async_copy": False}, ValueError, "eager_load_blocks needs async_copy"),
    ],
)
def test_bad_fields_are_named(fields, error, message):
    with pytest.raises(error, match=message):
        Config(**fields)
