import re

import pytest

from tileattn import Config
from tileattn._cli import sass as _sass
from tileattn._cli.main import main

SMALL = Config(d_head=32, B_c=32)
needs_disassembler = pytest.mark.skipif(not _sass.find_disassembler(), reason="no nvdisasm")


@pytest.fixture
def inspect(capsys):
    def output(*arguments):
        assert main(["inspect", "--gpu", "A100", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return output


def row(report, label):
    """The numbers in the first row of that label."""
    cells = re.search(rf"^  {label}  +(.*)", report, re.MULTILINE)[1]
    return [float(cell.replace(",", "")) for cell in cells.split()]


def test_the_report(inspect):
    report = inspect(SMALL, "--shape", "2,1k,4,32")
    assert "on the shape (2, 1024, 4, 32) fp16" in report
    assert row(report, "CTAs") == [2 * 4 * 16]
    assert row(report, "GFLOP in the GEMMs") == [round(4 * 2 * 4 * 1024**2 * 32 / 1e9, 2)]
    assert row(report, "shared memory, bytes") == [8192]
    assert 32 < row(report, "registers a thread")[0] < 256
    assert re.search(r"A: \d+ per SM \(\d+ warps\), limited by registers", report)


def test_persistent_blocks_against_one_a_tile(inspect):
    config = Config(family="hopper", d_head=32, B_c=32)
    report = inspect(config, config.replace(persistent=False), "--gpu", "H100")
    assert row(report, "CTAs")[:2] == [132, 16 * 16 * 32]


def test_a_config_too_large_for_the_gpu(inspect):
    large = Config(d_head=256, B_r=128, n_warps=8, Q_mma_load_K_tiles=2)
    assert "cannot run on this GPU, for lack of shared memory" in inspect(large, "--gpu", "4090")


@needs_disassembler
@pytest.mark.parametrize("mask", [[], ["--causal"]], ids=["full", "causal"])
def test_two_configs_side_by_side(inspect, mask):
    report = inspect(SMALL, SMALL.replace(B_c=64), *mask)
    # A warp multiplies its 16 rows twice a step, in fragments of 8 x 16.
    per_step = 2 * (32 * 32) // (8 * 16)
    assert row(report, "HMMA") == [per_step, 2 * per_step, per_step]
    assert row(report, "BAR") == [2, 2]
    whole = report.partition("Instructions in the kernel")[2]
    assert row(whole, "HMMA")[0] == per_step * (3 if mask else 2)


def test_a_jump_back_from_a_rare_path_is_no_loop():
    listing = """
        /*0000*/       MOV R1, RZ ;
    .L_x_0:
        /*0010*/  @!P0 BRA `(.L_x_2) ;
    .L_x_1:
        /*0020*/       HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0030*/       NOP ;
        /*0040*/   @P1 BRA `(.L_x_0) ;
        /*0050*/       HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0060*/       EXIT ;
    .L_x_2:
        /*0070*/       BRA `(.L_x_1) ;
    """
    assert _sass.opcodes_of(listing).main_loop == ["BRA", "HMMA", "BRA"]


def test_the_ptx(inspect):
    ptx = inspect(SMALL, "--ptx")
    assert ".target sm_80" in ptx
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert Config.parse(re.search(r"\.entry .*", ptx)[0]) == SMALL


@needs_disassembler
def test_the_sass(inspect):
    assert "HMMA.16816.F32" in inspect(SMALL, "--sass")


def test_without_a_disassembler(inspect, capsys, monkeypatch):
    monkeypatch.setattr(_sass, "find_disassembler", lambda: None)
    assert "pip install nvidia-cuda-nvdisasm" in inspect(SMALL)
    assert main(["inspect", str(SMALL), "--gpu", "A100", "--sass"]) == 1
    assert "pip install nvidia-cuda-nvdisasm" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 1,64,1,128", "needs dtype fp16 and d_head 128"),
        ("--dtype bf16", "needs dtype bf16 and d_head 32"),
        ("--shape 1,64,1,32 --shape 1,64,1,32", "one --shape"),
        ("--gpu V100", "GPU must be one of"),
        ("turbo", "cannot read config 'turbo'"),
    ],
)
def test_bad_input_is_named(capsys, options, message):
    assert main(["inspect", str(SMALL), *options.split()]) == 1
    assert message in capsys.readouterr().err
