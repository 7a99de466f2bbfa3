"""How the ``tileattn`` command ends, and ``tileattn info``."""

import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import tileattn
from tileattn import _core
from tileattn._cli.main import main

COMMAND = [sys.executable, "-m", "tileattn"]


def run(*arguments, stdout=subprocess.PIPE, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        [*COMMAND, *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment
    )


def test_an_error_takes_one_line(tmp_path):
    result = run("precompile", "sm_80", TILEATTN_NVRTC="/no/compiler", TILEATTN_CACHE_DIR=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("tileattn: TILEATTN_NVRTC does not name a usable NVRTC")


@pytest.mark.parametrize("space", ["ladder", "full"], ids=["buffered", "streaming"])
def test_a_closed_pipe_is_no_error(space):
    reader, writer = os.pipe()
    os.close(reader)
    result = run("configs", "--space", space, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


def test_a_full_disk_is_an_error():
    with Path("/dev/full").open("w") as full:
        result = run("configs", stdout=full)
    assert result.returncode == 1
    assert result.stderr == "tileattn: [Errno 28] No space left on device\n"


def test_ctrl_c_stops_precompiling_and_keeps_what_is_done(tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with subprocess.Popen(
        [*COMMAND, "precompile", "sm_80", "sm_86", "sm_89", "--folder", tmp_path],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = b""
        while not (counts := re.search(rb"compiling: .* [1-9]\d*/(\d+) \[", shown)):
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == 130
    assert 0 < len(list(tmp_path.glob("*.kernel"))) < int(counts[1])


def test_progress_loads_late_and_leaves_the_process_as_it_was():
    program = """
import multiprocessing, sys, threading, tileattn
assert "tqdm" not in sys.modules
from tileattn._ops.progress import ProgressBar
for sys.stderr in (None, sys.stderr):
    with ProgressBar() as bar:
        bar("compiling", 1, 2)
multiprocessing.set_start_method("spawn")
assert threading.active_count() == 1
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("option", ["--gpu", "--card", "--car"])
def test_a_gpu_is_named_by_either_option(capsys, option):
    assert main(["info", option, "A100"]) == 0
    assert "Kernels on the A100" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"), [("windw", '"windw" is not one of'), ("paged+bias", "no call has both")]
)
def test_info_refuses_wrong_features(capsys, words, cause):
    assert main(["info", "--features", words]) == 1
    output, errors = capsys.readouterr()
    assert output == ""
    assert errors.startswith(f'tileattn: features has "{words}"')
    assert cause in errors


def test_info_lists_the_kernels_of_features(capsys):
    assert main(["info", "--gpu", "H100", "--features", "varlen+dropout"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"_forward_\w*dropout", output)
    assert re.search(r"_backward_\w*packed", output)
    assert "paged     unavailable" in output


@pytest.mark.parametrize("options", [["--dtype", "e4m3"], ["--features", "fp8_kv"]], ids=str)
def test_info_lists_no_backward_for_fp8(capsys, options):
    assert main(["info", "--gpu", "H100", *options]) == 0
    assert "backward  unavailable: FP8 has no backward pass" in capsys.readouterr().out


def test_info_gives_the_reason_for_all_that_is_missing(tmp_path):
    (tmp_path / "file").touch()
    result = run(
        "info",
        TILEATTN_DRIVER="/no/driver",
        TILEATTN_NVRTC="/no/compiler",
        TILEATTN_CACHE_DIR=tmp_path / "file",
        TILEATTN_NUM_THREADS="many",
        TILEATTN_CONFIG="turbo",
    )
    assert (result.returncode, result.stderr) == (0, "")
    for reason in ("DRIVER", "NVRTC", "NUM_THREADS", "CONFIG"):
        assert f"unavailable: TILEATTN_{reason}" in result.stdout
    assert "cannot be written" in result.stdout
    assert "Kernels on the H100" in result.stdout


def test_info_shows_the_cache_and_the_kernel_of_a_shape(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TILEATTN_CACHE_DIR", str(tmp_path))
    (tmp_path / "one.kernel").write_bytes(bytes(3 << 19))
    (tmp_path / "notes.txt").touch()
    assert main(["info", "--gpu", "rtx 4090", "--shape", "1,72,8,80", "--dtype", "fp16"]) == 0
    output = capsys.readouterr().out
    assert f"tileattn  {tileattn.__version__}" in output
    assert "libnvrtc.so" in output
    assert f"{tmp_path}, 1 entry, 1.5 MiB" in output
    assert (
        "Kernels on the RTX 4090 (sm_89)\n  (1, 72, 8, 80) fp16\n    forward   (FP16, 96, "
        in output
    )
    assert "chosen by" in output
    for kernel in ("ampere_forward_narrow_", "ampere_backward_keys_", "_paged_narrow_"):
        assert kernel in output


@pytest.mark.parametrize(
    ("gpu", "forced", "outcome"),
    [
        ("H100", "", "forward   hopper (BF16, 512, 64, 64)"),
        ("H100", "ampere", "forward   (BF16, 512, 64, 32, 4)"),
        *((gpu, "", "they take 112 KiB") for gpu in ("sm_86", "sm_89", "sm_120")),
    ],
)
def test_info_on_the_widest_heads(gpu, forced, outcome):
    options = ["--gpu", gpu, "--shape", "1,64,1,512", "--dtype", "bf16"]
    assert outcome in run("info", *options, TILEATTN_CONFIG=forced).stdout


def test_info_on_latent_top_k_attention():
    printed = run("info", "--gpu", "H100", "--shape", "1,64,16,576", "--features", "key_indices")
    assert "latent_sparse" in printed.stdout
    assert "key_indices has no backward pass" in printed.stdout


@pytest.mark.parametrize(
    ("forced", "outcome"), [("", "forward   tileattn_decode_"), ("ampere", "chosen by")]
)
def test_info_on_few_queries(forced, outcome):
    options = ["--gpu", "H100", "--shape", "1,1,8,64", "--seq-k", "4k", "--dtype", "bf16"]
    assert outcome in run("info", *options, TILEATTN_CONFIG=forced).stdout


def test_info_on_short_sequences():
    options = ["--gpu", "H100", "--shape", "4096,16,8,64", "--dtype", "bf16"]
    assert "forward   tileattn_short_forward_" in run("info", *options).stdout


@pytest.mark.usefixtures("gpu")
def test_info_shows_the_gpu_present(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"GPU 0     {_core.Gpu.present(0).name}, sm_" in output
    assert "driver    CUDA 1" in output
    assert f"Kernels on the {_core.Gpu.present(0).name}" in output
