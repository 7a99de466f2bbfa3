"""The tuner, and how a call comes by its config."""

import programs
import pytest
from backends import newest_family

import tileattn
from tileattn import Config, _core

SLOW = Config(d_head=32, B_c=32, async_copy=False, eager_load_blocks=False, swizzled=False)
OTHER = Config(d_head=32, B_c=32)
SHAPE = (1, 40, 1, 32)
ONE_CALL = "gpu.check(*random_inputs('fp16', seq_q=30, seq_k=70, dim=32))"


def kernel_that_runs(folder, program=ONE_CALL, **variables):
    """The program's output, and the config of the one kernel that it left in a new cache."""
    output = programs.run(program, TILEATTN_CACHE_DIR=folder / "cache", **variables)
    (entry,) = (folder / "cache").iterdir()
    source = entry.read_bytes()
    start = source.index(b"tileattn::AmpereConfig{")
    return output, Config.parse(source[start : source.index(b"}", start) + 1].decode())


def table_with(folder, *lines):
    table = folder / "tuning.txt"
    table.write_text("\n".join(["version 1", *lines]))
    return table


@pytest.mark.parametrize(("dim", "causal"), [(32, False), (20, True)])
def test_every_candidate_is_checked_timed_and_ranked(gpu, dim, causal):
    candidates = [SLOW, str(OTHER), OTHER, Config(d_head=64)]
    trials = tileattn.tune(
        (2, 40, 2, dim),
        dtype="fp16",
        causal=causal,
        seq_k=33,
        kv_heads=1,
        space=candidates,
        save=False,
    )
    assert len(trials) == 3, "the two that fit, and the default"
    assert {SLOW, OTHER} < {trial.config for trial in trials}
    assert [trial.dropped_because for trial in trials] == [None] * 3
    assert trials == sorted(trials, key=lambda trial: trial.seconds)


def test_the_widest_heads_can_be_tuned(gpu):
    config = Config(d_head=512, B_c=32, Q_mma_load_K_tiles=2)
    if _core.Gpu.present(0).shared_bytes_per_cta < 112 << 10:
        pytest.skip("the GPU has too little shared memory")
    trials = tileattn.tune((1, 40, 1, 264), dtype="fp16", space=[config], save=False)
    assert config in [trial.config for trial in trials]
    assert not any(trial.dropped_because for trial in trials)


@pytest.mark.gpu
def test_the_fp8_forward_can_be_tuned():
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    config = Config.parse("hopper (E4M3, 64, 128, 64): pingpong+persistent+2_stages")
    trials = tileattn.tune((1, 200, 1, 64), dtype="e4m3", space=[config], save=False)
    assert config in [trial.config for trial in trials]
    assert [trial.dropped_because for trial in trials] == [None] * 2


def test_the_winner_is_saved_and_an_interruption_keeps_it(gpu, tmp_path):
    program = f"""
import pytest
from tileattn import _core
print(tileattn.tune({SHAPE}, dtype="fp16", space=[{str(OTHER)!r}])[0].config)

def interrupt(stage, done, total):
    if stage == "timing":
        raise KeyboardInterrupt

with pytest.raises(KeyboardInterrupt):
    shape = _core.Shape("fp16", 1, 70, 70, 1, 1, 32, False)
    _core.tune(shape, [tileattn.Config(d_head=32)], 0, True, interrupt)
"""
    table = tmp_path / "new/tuning.txt"
    winner = Config.parse(programs.run(program, TILEATTN_TUNING_TABLE=table))
    (entry,) = table.read_text().splitlines()[2:]
    assert entry.startswith(f"{_core.Gpu.present(0).name} | none | short | {winner}  # ")


def test_later_calls_use_the_table(gpu, tmp_path):
    table = table_with(tmp_path, f"{_core.Gpu.present(0).name} | none | short | {SLOW}")
    assert kernel_that_runs(tmp_path, TILEATTN_TUNING_TABLE=table) == ("", SLOW)


def test_a_damaged_table_warns_and_its_good_lines_still_count(gpu, tmp_path):
    table = table_with(
        tmp_path, f"{_core.Gpu.present(0).name} | none | short | {SLOW}", "H100 | no"
    )
    output, config = kernel_that_runs(tmp_path, TILEATTN_TUNING_TABLE=table)
    assert f"UserWarning: ignoring part of the tuning table {table}, line 3: " in output
    assert config == SLOW


def test_the_variable_overrides_the_table_but_not_the_caller(gpu, tmp_path):
    table = table_with(tmp_path, f"{_core.Gpu.present(0).name} | none | short | {SLOW}")
    variables = {"TILEATTN_TUNING_TABLE": table, "TILEATTN_CONFIG": OTHER}
    assert kernel_that_runs(tmp_path / "forced", **variables)[1] == OTHER
    explicit = f"{ONE_CALL[:-1]}, config={str(SLOW)!r})"
    assert kernel_that_runs(tmp_path / "explicit", explicit, **variables)[1] == SLOW


@pytest.mark.parametrize(
    ("forced", "message"), [(Config(), "needs dtype fp16 and d_head 32"), ("fast", "cannot read")]
)
def test_a_variable_that_does_not_fit_is_named(gpu, forced, message):
    program = f"""
import pytest
with pytest.raises(ValueError, match="TILEATTN_CONFIG.*{message}"):
    {ONE_CALL}
"""
    programs.run(program, TILEATTN_CONFIG=forced)


def test_a_forced_hopper_family_takes_negative_strides_in_both_directions(gpu, tmp_path):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    program = "gpu.check_backward(*(x[:, ::-1] for x in random_inputs('bf16', batch=1)))"
    programs.run(program, TILEATTN_CONFIG="hopper", TILEATTN_CACHE_DIR=tmp_path)
    kernels = b"".join(entry.read_bytes() for entry in tmp_path.iterdir())
    assert b"tileattn_hopper_forward" in kernels
    assert b"tileattn_ampere" not in kernels


def test_the_command(gpu, tmp_path):
    arguments = ["tune", "--shape", "1,40,1,32", "--dtype", "fp16", "--config", str(OTHER)]
    program = f"from tileattn._cli.main import main; assert main({arguments}) == 0"
    output = programs.run(program, TILEATTN_TUNING_TABLE=tmp_path / "tuning.txt")
    assert str(OTHER) in output
    assert output.endswith(f"2 timed\n  saved to {tmp_path / 'tuning.txt'}\n")


def test_a_damaged_table_stops_the_tuner_before_it_starts(monkeypatch, tmp_path):
    table = table_with(tmp_path, "nonsense")
    monkeypatch.setenv("TILEATTN_TUNING_TABLE", str(table))
    with pytest.raises(ValueError, match="is left as it is, because of line 2"):
        tileattn.tune(SHAPE)
    assert table.read_text() == "version 1\nnonsense"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": (1, 2, 3)}, ValueError, r"must be \(batch, seq_q, heads, dim\)"),
        ({"shape": 8}, TypeError, "shape is an int, but it must be a sequence"),
        ({"space": [3]}, TypeError, "a config is 3"),
        ({"shape": (1, 2.5, 3, 4)}, TypeError, "2.5, but it must be an int"),
        ({"shape": (1, 0, 1, 32)}, ValueError, "at least 1"),
        ({"shape": (1, 2**70, 1, 32)}, ValueError, r"below 2\^31"),
        ({"shape": (1, 8, 1, 584)}, ValueError, "at most 576"),
        ({"shape": (1, 8, 3, 32), "kv_heads": 2}, ValueError, "not a multiple"),
        ({"dtype": "fp32"}, ValueError, "dtype is 'fp32'"),
        ({"dtype": None}, TypeError, "dtype is None"),
        ({"space": "huge"}, ValueError, "huge"),
        ({"space": []}, ValueError, "space is empty"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tileattn.tune(**{"shape": SHAPE, "save": False} | arguments)
