"""What only the emulator can show of the Ampere family's backward pass."""

import ctypes
import os

import numpy as np
import programs
import pytest
from backends import DeviceArrayBackend, random_inputs

pytestmark = pytest.mark.emulated

# One of each way to share the work: none, two roles, and parts with two stages or one.
WIDTHS = [64, 128, 256]


def gradients(dim):
    inputs = random_inputs("bf16", batch=1, seq_q=150, seq_k=200, kv_heads=1, dim=dim)
    return DeviceArrayBackend().of_family("ampere").check_backward(*inputs, causal=True)


@pytest.mark.parametrize("dim", WIDTHS)
def test_there_is_no_bank_conflict(dim):
    counter = ctypes.CDLL(os.environ["TILEATTN_DRIVER"]).emulator_bank_conflicts_so_far
    counter.restype = ctypes.c_long
    before = counter()
    gradients(dim)
    assert counter() == before


@pytest.mark.parametrize("dim", WIDTHS)
def test_the_order_of_warps_changes_no_bit(monkeypatch, dim):
    first = gradients(dim)
    for seed in range(4):
        monkeypatch.setenv("EMULATOR_SEED", str(seed))
        assert all(np.array_equal(result, first[name]) for name, result in gradients(dim).items())


@pytest.mark.parametrize("capability", [80, 86])
def test_a_gpu_with_less_shared_memory(capability):
    program = f"""
inputs = random_inputs("bf16", batch=1, heads=1, dim={512 if capability == 80 else 256})
gpu.check_backward(*inputs, causal=True)
"""
    programs.run(program, EMULATOR_CAPABILITY=capability)
