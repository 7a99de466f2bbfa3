import numpy as np
import pytest

from tileattn import Config, _core, configs
from tileattn._cli.main import main


def tiles(found):
    return {(config.B_r, config.B_c, config.n_warps) for config in found}


@pytest.mark.parametrize("d_head", [32, 64, 96, 128, 192, 256])
def test_the_classic_space_has_forty_a_dtype(d_head):
    found = configs(d_head=d_head)
    assert len(set(found)) == 80
    assert [config.dtype for config in found] == ["fp16"] * 40 + ["bf16"] * 40
    assert {config.d_head for config in found} == {d_head}


def test_the_classic_space_keeps_q_in_registers_only_at_64_by_64():
    assert tiles(configs(Q_mma_load_K_tiles=0)) == {(64, 64, 4)}
    assert tiles(configs(Q_mma_load_K_tiles=2)) == {(64, 32, 4), (128, 32, 4), (128, 64, 4)}


def test_the_full_space_lacks_only_invalid_configs():
    full = configs("full")
    assert set(configs()) < set(full)
    # dtype, (B_r, warps), B_c, (Q, K), then V, buffer and softmax
    assert len(set(full)) == len(full) == 2 * 3 * 3 * 3 * 2**3


def test_the_hopper_space_tries_its_switches_one_at_a_time():
    found = configs("hopper", dtype="bf16", B_r=128, B_c=128, stages=2, q_in_registers=False)
    plain = Config(family="hopper", dtype="bf16")
    changes = [{}, {"pingpong": False}, {"overlap": True}, {"cluster": 2}, {"persistent": False}]
    assert found == [plain.replace(**change) for change in changes]
    assert {config.cluster for config in configs("hopper", cluster=2)} == {2}


def test_the_widest_heads_leave_only_the_tiles_that_fit():
    expected = {(64, 32, 4), (64, 64, 4), (128, 32, 4), (128, 32, 8), (128, 64, 4), (128, 64, 8)}
    assert tiles(configs("full", d_head=512)) == expected
    assert {rung.d_head for rung in configs("ladder", d_head=512)} == {512}


def test_the_ladder():
    *rungs, last = configs("ladder")
    assert [str(rung).removeprefix("(FP16, 128, 64, 64, 4): ") for rung in rungs] == [
        "async+load_0_0_0_tiles",
        "async+swizzled+load_0_0_0_tiles",
        "async+eager+swizzled+load_0_0_0_tiles",
        "async+eager+swizzled+load_2_2_2_tiles",
        "async+eager+swizzled+load_2_2_2_tiles+buffer",
        "async+eager+swizzled+load_2_2_2_tiles+buffer+opt_softmax",
    ]
    long = _core.Shape("fp16", 16, 4096, 4096, 16, 16, 128, False)
    assert last == _core.plan_for(long, _core.Gpu.known("H100"), "ampere").config
    assert len(_core.ladder_labels()) == len(rungs) + 1
    assert {rung.dtype for rung in configs("ladder", dtype="bf16")} == {"bf16"}


def test_filters_take_one_value_or_several():
    found = configs(" Full ", dtype=np.float16, d_head=[64, 64, 96], B_c={32, 128}, n_warps=8)
    assert len(found) == 2 * 2 * 24
    assert tiles(found) == {(128, 32, 8), (128, 128, 8)}
    assert configs(B_r=None) == configs()
    assert configs(B_r=128, Q_mma_load_K_tiles=0) == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"space": "huge"}, ValueError, "space is 'huge'.*'classic', 'full', 'ladder'"),
        ({"warps": 4}, TypeError, "no field 'warps'"),
        ({"B_c": [64, 128]}, ValueError, "classic space has B_c=128; there it is 32 or 64"),
        ({"B_r": "64"}, TypeError, "B_r is '64'"),
        ({"d_head": 80}, ValueError, "d_head 80: d_head must be 32, 64"),
        ({"space": "hopper", "d_head": 512, "B_r": 128}, ValueError, "B_r"),
        ({"dtype": "fp32"}, ValueError, "dtype is 'fp32'"),
    ],
)
def test_bad_filters_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        configs(**arguments)


@pytest.mark.parametrize(("option", "form"), [([], str), (["--cpp"], Config.to_cpp)])
def test_the_command(capsys, option, form):
    filters = "--dtype BF16 --B_r 128 --b-c 32,128 --optimized-softmax off"
    assert main(["configs", "--space", "full", *filters.split(), *option]) == 0
    expected = configs("full", dtype="bf16", B_r=128, B_c=[32, 128], optimized_softmax=False)
    assert capsys.readouterr().out.splitlines() == list(map(form, expected))
