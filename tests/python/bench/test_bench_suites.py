"""The suites `scaling`, `random` and `corners` of ``tileattn bench``."""

import json
import math
import sys
import types
from dataclasses import replace

import pytest

import tileattn
from tileattn._bench.contenders import DEFAULT, Contender
from tileattn._bench.harness import DeviceArrayHarness
from tileattn._bench.measure import Result, measure
from tileattn._bench.report import series_tables
from tileattn._bench.suites import SUITES, random_suite, suite_workloads
from tileattn._bench.workloads import Workload, self_attention
from tileattn._cli import main as _cli

pytestmark = pytest.mark.usefixtures("quick_timing")


def shrunk(workload):
    """The same heads, head dims and features, on few tokens."""
    shape, features = workload.shape, workload.features
    lengths = {
        name: tuple(min(length, most) for length in getattr(features, name)[:3])
        for name, most in [("packed", 30), ("seqlens_q", 40), ("seqlens_k", 70)]
    }
    packed = sum(lengths["packed"])
    sizes = {"seq_q": packed or min(shape.seq_q, 40), "seq_k": packed or min(shape.seq_k, 70)}
    shape = replace(shape, batch=min(shape.batch, 3), **sizes)
    return replace(workload, shape=shape, features=replace(features, **lengths))


def backward_of(workload):
    return replace(workload, features=replace(workload.features, backward=True))


def test_a_seed_decides_the_random_shapes(bench):
    default, zero, one = (
        bench(f"--list --suite random {seed}").out for seed in ("", "--seed 0", "--seed 1")
    )
    assert default == zero
    assert random_suite(0)["chunk-0.0"] != random_suite(1)["chunk-1.0"]
    assert one.startswith("random/chunk-1.0 ")
    # Saved results name a workload by its seed, so the shapes must not change.
    assert str(random_suite(0)["long-0.3"]) == "(1, 11457, 21, 192) bf16 dim_v=128"


@pytest.mark.parametrize("seed", ["-1", "1.5", "x"])
def test_a_bad_seed_is_explained(capsys, seed):
    with pytest.raises(SystemExit):
        _cli.main(["bench", "--suite", "random", "--seed", seed])
    assert "is not a whole number" in capsys.readouterr().err


def test_every_random_shape_is_valid_and_fits_a_small_gpu():
    for seed in range(50):
        for workload in random_suite(seed).values():
            workload.shape.on_gpu()
            assert len(workload.seqlens_q) == workload.shape.batch
            lengths = zip(workload.seqlens_q, workload.seqlens_k, strict=True)
            assert all(0 < queries <= keys <= workload.shape.seq_k for queries, keys in lengths)
            assert 2 * sum(map(math.prod, workload.input_sizes)) < 2**32


@pytest.mark.parametrize("suite", ["corners", "scaling", "random"])
def test_the_backward_leaves_out_the_workloads_with_a_cache(bench, suite):
    forward, backward = (bench(f"--list --suite {suite} {x}").out for x in ("", "--backward"))
    expected = [line.split()[0] for line in forward.splitlines() if "page_size" not in line]
    assert [line.split()[0] for line in backward.splitlines()] == expected
    assert "page_size" in forward


@pytest.mark.parametrize("suite", ["corners", "random"])
def test_every_kind_passes_the_check(torch_harness, suite):
    for workload in map(shrunk, suite_workloads([suite], None, 0)[:24]):
        for each in (
            [workload] if workload.features.page_size else [workload, backward_of(workload)]
        ):
            [result] = measure(each, [DEFAULT], torch_harness)
            assert result.status == "ok", (each.title(), result.note)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", ["page1-decode", "swin-bias"])
def test_a_corner_passes_the_check_on_a_gpu(name):
    [result] = measure(shrunk(SUITES["corners"][name]), [DEFAULT], DeviceArrayHarness())
    assert result.status == "ok", result.note


def test_the_gradient_of_a_learned_bias_is_checked(monkeypatch, torch_harness):
    def halved(*inputs, bias, attention=tileattn.attention, **options):
        return attention(*inputs, bias=(bias + bias.detach()) / 2, **options)

    workload = backward_of(shrunk(SUITES["corners"]["swin-bias"]))
    monkeypatch.setattr(tileattn, "attention", halved)
    results = measure(workload, [DEFAULT, Contender("torch-sdpa", "peer")], torch_harness)
    assert [result.status for result in results] == ["wrong", "ok"]


@pytest.mark.parametrize(("seq_q", "expected"), [(5, {"num_splits": 0}), (9, {})])
def test_flash_attention_3_may_split_a_longer_context(monkeypatch, seq_q, expected):
    package = types.SimpleNamespace(flash_attn_func=lambda **options: options)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    workload = Workload(replace(self_attention(1, 9, 2, 64).shape, seq_q=seq_q))
    assert Contender("flash-attn-3", "peer").bind(workload, {})() == expected


def test_a_series_marks_its_cliffs():
    workloads = suite_workloads(["scaling"], None, 0)[:6]
    times = [10e-6, 11e-6, 20e-6, 20e-6, 90e-6, 45e-6]
    results = [Result(x, DEFAULT, seconds=time) for x, time in zip(workloads, times, strict=True)]
    results += [Result(workloads[4], Contender(str(x), "peer"), seconds=x) for x in (1, 27e-6)]
    assert list(series_tables(results)) == [
        "",
        "queries, tileattn",
        "    size       time  vs previous   FLOP ratio  vs peer",
        "       1   10.00 us            -            -        -",
        "       2   11.00 us        1.10x        2.00x        -",
        "       4   20.00 us        1.82x        2.00x        -",
        "       8   20.00 us        1.00x        2.00x        -",
        "       9   90.00 us        4.50x        1.12x    0.30x  CLIFF",
        "      16   45.00 us        0.50x        1.78x        -  CLIFF",
    ]


def test_a_series_gets_a_table_and_the_usual_records(monkeypatch, bench):
    small = {name: shrunk(each) for name, each in SUITES["scaling"].items()}
    monkeypatch.setitem(SUITES, "scaling", small)
    options = "--device cpu --peers none --format json"
    output = bench(f"--suite scaling --only decode-page-? {options} --batch-invariant")
    assert "decode-page, tileattn" in output.err
    assert "decode-page, batch-invariant" in output.err
    [usual] = json.loads(bench(f"--shape 1,8,1,8 {options}").out)
    assert [list(record) for record in json.loads(output.out)] == [list(usual)] * 8
