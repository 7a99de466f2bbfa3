"""What only the emulator can show: bank conflicts, other warp orders and other GPUs."""

import numpy as np
import programs
import pytest
from backends import DeviceArrayBackend, last_bank_conflicts, random_inputs

from tileattn import Config

pytestmark = pytest.mark.emulated


def bank_conflicts(config, key_blocks):
    inputs = random_inputs(
        "fp16", batch=1, heads=1, seq_q=64, seq_k=key_blocks * config.B_c, dim=config.d_head
    )
    DeviceArrayBackend().check(*inputs, config=config)
    return last_bank_conflicts()


@pytest.mark.parametrize("d_head", [32, 64, 96, 128, 192, 256])
def test_the_swizzle_leaves_no_bank_conflict(d_head):
    assert bank_conflicts(Config(d_head=d_head), key_blocks=3) == 0


def test_without_the_swizzle_every_matrix_load_conflicts_eightfold():
    config = Config(swizzled=False)
    per_step = bank_conflicts(config, key_blocks=3) - bank_conflicts(config, key_blocks=2)
    matrices_of_k_and_v = 2 * config.B_c * config.d_head // 64
    assert per_step == config.n_warps * matrices_of_k_and_v * 7


@pytest.mark.parametrize(
    "config",
    [Config(), Config(Q_mma_load_K_tiles=2), Config(eager_load_blocks=False, async_copy=False)],
    ids=str,
)
def test_the_order_of_warps_changes_no_bit(monkeypatch, config):
    inputs = random_inputs("fp16", batch=1, heads=1, seq_q=100, seq_k=300, dim=128)
    results = []
    for seed in range(12):
        monkeypatch.setenv("EMULATOR_SEED", str(seed))
        results.append(DeviceArrayBackend().check(*inputs, causal=True, config=config))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("capability", [80, 86])
def test_a_gpu_with_less_shared_memory(capability):
    program = """
import pytest
inputs = random_inputs("bf16", batch=1, heads=1, seq_q=1030, seq_k=1030, dim=256)
gpu.check(*inputs, causal=True)
with pytest.raises(ValueError, match="must fit the GPU's shared memory"):
    gpu.check(*inputs, config="(BF16, 256, 128, 128, 8)")
"""
    programs.run(program, EMULATOR_CAPABILITY=capability)
