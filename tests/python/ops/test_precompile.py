import programs
import pytest

from tileattn import Config, _core, precompile
from tileattn._cli.main import main

# It is for fp16, so each of its kernels has a twin for long rows.
SMALL = Config(d_head=32, B_c=32, optimized_softmax=False)


def run_from(cache, program):
    """Runs with no compiler, and checks that the cache stays as it is."""
    before = {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()}
    cache.chmod(0o555)
    try:
        programs.run(program, TILEATTN_CACHE_DIR=cache, TILEATTN_NVRTC="/no/compiler")
    finally:
        cache.chmod(0o700)
    assert {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()} == before


@pytest.mark.usefixtures("gpu")
def test_every_length_and_scale_runs_without_a_compiler(tmp_path):
    architecture = _core.Gpu.present(0).architecture
    precompile(architecture, tmp_path, dtype="fp16", head_dims=24, causal=True)
    program = """
for length in (9, 100, 1030):
    for scale in (None, -0.1, 0.0):
        inputs = random_inputs("fp16", batch=1, seq_q=length, seq_k=length, heads=1, dim=24)
        gpu.check(*inputs, causal=True, scale=scale)
gpu.check(*random_inputs("fp16", seq_q=2, seq_k=300, heads=3, kv_heads=1, dim=24), causal=True)
"""
    run_from(tmp_path, program)


@pytest.mark.usefixtures("gpu")
def test_every_mask_and_width_of_a_config_runs_without_a_compiler(tmp_path):
    assert precompile(_core.Gpu.present(0).architecture, tmp_path, configs=SMALL).kernels == 16
    program = f"""
for causal in (False, True):
    for dim in (16, 32):
        gpu.check(*random_inputs("fp16", dim=dim), causal=causal, config="{SMALL}")
"""
    run_from(tmp_path, program)


@pytest.mark.usefixtures("gpu")
def test_the_backward_pass_runs_without_a_compiler(tmp_path):
    options = ["--folder", str(tmp_path), "--head-dims", "24", "--causal", "--config", str(SMALL)]
    assert main(["precompile", _core.Gpu.present(0).architecture, *options, "--backward"]) == 0
    program = f"""
for seq_q in (70, 0):
    q, k, v = random_inputs("fp16", seq_q=seq_q, dim=24)
    gpu.run_backward(q, k, v, q, causal=True, config="{SMALL}")
"""
    run_from(tmp_path, program)


@pytest.mark.usefixtures("gpu")
def test_features_run_without_a_compiler(tmp_path):
    options = ["--folder", str(tmp_path), "--head-dims", "24", "--causal", "--config", str(SMALL)]
    features = ["--features", "Sinks, WINDOW varlen", "--features", "key-mask+fp32_bias+key range"]
    assert main(["precompile", _core.Gpu.present(0).architecture, *options, *features]) == 0
    program = f"""
import numpy as np
from backends import packed_inputs
common = dict(causal=True, config="{SMALL}")
inputs, offsets = packed_inputs("fp16", [40, 7], dim=24)
gpu.check(*inputs, **offsets, window=(9, None), sinks=np.ones(2, np.float32), **common)
gpu.check(
    *random_inputs("fp16", dim=24),
    mask=np.arange(90) % 3 != 1,
    bias=np.linspace(-1, 1, 90, dtype=np.float32),
    q_offset=np.array([5, 20], np.int32),
    **common,
)
"""
    run_from(tmp_path, program)


def test_a_combination_is_the_same_however_it_is_spelled(tmp_path):
    spellings = ["key_mask+softcap", " SoftCap, Key-Mask ", "KeyMask|softcap|softcap"]
    filters = {"head_dims": 20, "causal": False, "configs": SMALL}
    result = precompile("sm_80", tmp_path, features=spellings, **filters)
    assert result.kernels == 6, "the plain pair for both signs of the scale, and the combination"
    assert len(list(tmp_path.glob("*softcap_keymask*"))) == 2


def test_only_what_is_missing_or_damaged_is_compiled(tmp_path, capsys):
    folder = tmp_path / "new/cache"
    filters = {"head_dims": 20, "causal": False, "configs": str(SMALL)}
    result = precompile(["A100", "sm_80", "8.9"], folder, **filters)
    assert (result.folder, result.kernels, result.compiled) == (folder, 8, 8)
    (entry,) = folder.glob("*narrow_FP16*sm_89*")
    entry.write_bytes(entry.read_bytes()[:-1])

    options = ["--folder", str(folder), "--head-dims", "20", "--no-causal", "--config", str(SMALL)]
    assert main(["precompile", "sm_80,sm_89", *options]) == 0
    assert capsys.readouterr() == (f"8 kernels in {folder}: 1 compiled, 7 already there\n", "")


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match=r"cannot write kernels to .*not a folder"):
        precompile("sm_80", tmp_path / "file/cache")
    tmp_path.chmod(0o777)
    with pytest.raises(RuntimeError, match="chmod go-w"):
        precompile("sm_80", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"architectures": []}, ValueError, "architectures is empty"),
        ({"architectures": "sm_75"}, ValueError, 'but got "sm_75"'),
        ({"architectures": 80}, TypeError, "an architecture is 80"),
        ({"folder": ""}, ValueError, "folder is empty"),
        ({"dtype": "fp32"}, ValueError, "dtype is 'fp32'"),
        ({"head_dims": 584}, ValueError, "a head dim is 584"),
        ({"head_dims": []}, ValueError, "head_dims is empty"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"configs": SMALL, "dtype": "bf16"}, ValueError, "is not for the dtype"),
        ({"configs": Config(d_head=256, B_r=128)}, ValueError, "cannot run on sm_86"),
        ({"head_dims": 512}, ValueError, "RTX 3090 holds tiles only up to 256"),
        ({"features": "window+sink"}, ValueError, '"sink" is not one of window, softcap'),
        ({"features": "key+sinks"}, ValueError, '"key" is not one of'),
        ({"features": ["sinks", " + "]}, ValueError, "names none of window"),
        ({"dtype": "e4m3", "features": "dropout"}, ValueError, "both dtype e4m3 and dropout"),
        ({"features": "mask+varlen"}, ValueError, "no call has both varlen and mask"),
        ({"features": "bias+fp32_bias"}, ValueError, "no call has both bias and fp32_bias"),
        ({"features": [["window", "sinks"]]}, TypeError, "an entry must be a str"),
    ],
)
def test_bad_input_is_named(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        precompile(**{"architectures": "sm_86", "folder": tmp_path} | arguments)
    assert list(tmp_path.iterdir()) == []
