"""The Hopper family: its configs, and what a persistent kernel can get wrong."""

import pickle

import pytest
from backends import guarded, random_inputs

import tileattn
from tileattn import Config, _core

BASE = Config(family="hopper", d_head=64)
CONFIGS = [
    BASE,
    BASE.replace(dtype="bf16", q_in_registers=True),
    BASE.replace(B_r=192, B_c=48, stages=4),
    BASE.replace(B_c=208, pingpong=False, persistent=False),
    BASE.replace(d_head=96, B_c=80, stages=3, q_in_registers=True, overlap=True),
    BASE.replace(d_head=128, B_c=176, cluster=2),  # room for only one tile of Q
]


@pytest.fixture
def hopper(gpu):
    if _core.Gpu.present(0).architecture != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return gpu


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_config_survives_every_round_trip(config):
    texts = [str(config), str(config).upper(), repr(config), config.to_cpp()]
    twins = {*map(Config.parse, texts), eval(repr(config)), pickle.loads(pickle.dumps(config))}
    assert twins == {config}


def test_the_short_form_and_a_kernel_name():
    flags = "q_in_registers+pingpong+persistent+2_stages"
    assert str(CONFIGS[1]) == f"hopper (BF16, 64, 128, 128): {flags}"
    name = "tileattn_hopper_forward_causal_packed_BF16_64_128_128_" + flags.replace("+", "_")
    assert Config.parse(name) == CONFIGS[1]
    with pytest.raises(ValueError, match="cut short"):
        Config.parse(name[:-9])


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"B_r": 64}, ValueError, "B_r must be 128 or 192"),
        ({"B_c": 100}, ValueError, "a multiple of 16"),
        ({"stages": 1}, ValueError, "stages must be"),
        ({"cluster": 4}, ValueError, "cluster must be 1 or 2"),
        ({"d_head": 512}, ValueError, "above d_head 256, B_r and B_c must be 64"),
        ({"B_r": 192}, ValueError, "must fit a thread's registers"),
        ({"stages": 4}, ValueError, "shared memory"),
        ({"n_warps": 4}, TypeError, "no field 'n_warps'"),
        ({"family": "volta"}, ValueError, "family is 'volta'"),
    ],
)
def test_bad_fields_are_named(fields, error, message):
    with pytest.raises(error, match=message):
        Config(**{"family": "hopper"} | fields)


def test_the_space_holds_only_this_family():
    space = tileattn.configs("hopper", dtype="fp16", d_head=64, pingpong=True)
    assert BASE in space
    assert {config.family for config in space} == {"hopper"}
    assert not hasattr(BASE, "swizzled")


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_config_gives_right_results(hopper, config, causal):
    inputs = random_inputs(config.dtype, heads=3, seq_q=330, seq_k=459, dim=config.d_head)
    hopper.check(*inputs, causal=causal, config=config)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(20, 30), (300, 140)])
def test_each_block_runs_through_several_tiles(hopper, causal, seq_q, seq_k):
    heads = 3 * _core.Gpu.present(0).sm_count + 1
    inputs = random_inputs("fp16", batch=1, heads=heads, seq_q=seq_q, seq_k=seq_k, dim=32)
    hopper.check(*inputs, causal=causal, config="hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("seq", [2, 66, 130, 146])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_zeros_of_the_next_tile_do_not_overtake_the_loads_of_q(cuda, seq, packed):
    """TMA fills the rows past a sequence at once, and this config has room for one tile of Q."""
    if _core.Gpu.present(0).architecture != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    torch, batch = cuda.torch, 184
    config = Config.parse(
        "hopper (BF16, 128, 128, 112): q_in_registers+pingpong+overlap+persistent+3_stages"
    )
    qkv = torch.randn(3, batch, seq, 12, 128, dtype=torch.bfloat16, device="cuda")
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * seq
    expected = tileattn.attention(*qkv, config="ampere").float()
    for _ in range(20):
        if packed:
            out = tileattn.attention_varlen(*qkv.flatten(1, 2), starts, starts, config=config)
        else:
            out = tileattn.attention(*qkv, config=config)
        errors = (out.view_as(expected) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < 0.02


@pytest.mark.parametrize("config", [None, "hopper"])
def test_strides_that_tma_cannot_take(hopper, config):
    q, k, v = random_inputs("fp16")
    backwards = guarded(k.shape, k.dtype)[:, ::-1]
    backwards[...] = k
    hopper.check(q, backwards, v, config=config)


@pytest.mark.parametrize("kv_heads", [1, 2], ids=["twin-heads", "twin-blocks"])
@pytest.mark.parametrize(
    ("seq_q", "options"), [(500, {}), (8300, {"window": (150, 0), "q_offset": -7700})]
)
def test_clusters(hopper, kv_heads, seq_q, options):
    batch = _core.Gpu.present(0).sm_count * 128 // seq_q + 1
    inputs = random_inputs("fp16", batch=batch, kv_heads=kv_heads, seq_q=seq_q, seq_k=520, dim=32)
    hopper.check(*inputs, **options, config=BASE.replace(d_head=32, B_c=64, cluster=2))
