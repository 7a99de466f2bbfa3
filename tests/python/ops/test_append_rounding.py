"""The bytes that append_kv writes to an FP8 cache, for every 16-bit number."""

import ml_dtypes
import numpy as np
import programs
import pytest
from reference import DTYPES

import tileattn

E4M3 = ml_dtypes.float8_e4m3fn
NAN_BYTE = 0x7F


@np.errstate(all="ignore")
def expected_bytes(tokens, scale):
    numbers = tokens.astype(np.float32)
    quotients = np.where(numbers == 0, numbers, numbers / scale[:, None])
    rounded = quotients.clip(-448, 448).astype(E4M3).view(np.uint8)
    return np.where(np.isnan(quotients), NAN_BYTE, rounded)


def check_every_number(backend, dtype):
    """A head for each scale. The reciprocal of 7 would miss ties, and the last gives subnormals."""
    k_scale = np.array([1, 7, 0], np.float32)
    v_scale = np.array([0.013, 1e-40, 3e38], np.float32)
    numbers = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype])
    tokens = np.repeat(numbers.reshape(256, 1, 256), 3, axis=1)
    slots = np.random.default_rng(0).permutation(len(tokens))

    caches = [backend.place(np.ones((16, 16, 3, 256), E4M3)) for _ in "kv"]
    options = backend.place_options({"slots": slots, "k_scale": k_scale, "v_scale": v_scale})
    placed = backend.place(tokens)
    tileattn.append_kv(*caches, placed, placed, **options)
    for cache, scale in zip(caches, (k_scale, v_scale), strict=True):
        written = backend.download(cache).view(np.uint8).reshape(tokens.shape)[slots]
        np.testing.assert_array_equal(written, expected_bytes(tokens, scale))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_number(gpu, dtype):
    check_every_number(gpu, dtype)


@pytest.mark.parametrize("scale", [-0.0, np.float32([-0.0])], ids=["number", "array"])
def test_a_scale_of_minus_zero_turns_no_sign(backend, scale):
    tokens = backend.place(np.ones((1, 1, 16), DTYPES["bf16"]))
    caches = [backend.place(np.zeros((1, 1, 1, 16), E4M3)) for _ in "kv"]
    options = {"slots": np.int32([0]), "k_scale": scale, "v_scale": scale}
    tileattn.append_kv(*caches, tokens, tokens, **backend.place_options(options))
    assert all((backend.download(cache) == 448).all() for cache in caches)


@pytest.mark.emulated
def test_every_number_on_a_gpu_without_fp8_conversions():
    program = """
from test_append_rounding import check_every_number
check_every_number(gpu, "fp16")
check_every_number(gpu, "bf16")
"""
    programs.run(program, EMULATOR_CAPABILITY=80)
