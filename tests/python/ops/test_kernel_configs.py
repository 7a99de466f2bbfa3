"""Every field of a config leads to a kernel that is right."""

import pytest
from backends import DeviceArrayBackend, random_inputs

from tileattn import Config, configs

CONFIGS = [
    Config(),
    Config(dtype="bf16"),
    Config(d_head=64),
    Config(B_r=128),
    Config(B_c=32),
    Config(B_c=128),
    Config(B_r=128, n_warps=8),
    Config(eager_load_blocks=False),
    Config(eager_load_blocks=False, async_copy=False),
    Config(swizzled=False),
    Config(Q_mma_load_K_tiles=2),
    Config(Q_mma_load_K_tiles=8, K_mma_load_K_tiles=8, V_mma_load_K_tiles=4),
    Config(K_mma_load_K_tiles=0),
    Config(V_mma_load_K_tiles=0),
    Config(mma_double_buffer_loads=True),
    Config(optimized_softmax=False),
    # More threads than the tile has chunks in a panel.
    Config(d_head=96, B_r=128, B_c=32, n_warps=8, K_mma_load_K_tiles=4),
    Config(d_head=32, B_c=32, swizzled=False, eager_load_blocks=False, async_copy=False),
]


def check(gpu, config):
    inputs = random_inputs(config.dtype, batch=1, seq_q=200, seq_k=459, dim=config.d_head)
    gpu.check(*inputs, causal=True, config=config)


@pytest.mark.parametrize("config", CONFIGS + configs("ladder"), ids=str)
def test_each_field_and_each_rung_gives_right_results(gpu, config):
    check(gpu, config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", configs("classic"), ids=str)
def test_each_classic_config_gives_right_results(config):
    check(DeviceArrayBackend(), config)
