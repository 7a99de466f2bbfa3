"""The workloads of ``tileattn bench`` that have e4m3 inputs."""

import json
import sys
import types
from dataclasses import replace

import pytest

import tileattn
from tileattn import _core
from tileattn._bench.contenders import BATCH_INVARIANT, DEFAULT, Contender
from tileattn._bench.harness import DeviceArrayHarness, NumPyHarness
from tileattn._bench.measure import measure
from tileattn._bench.peers import PEERS
from tileattn._bench.suites import FP8_SUITES, SUITES
from tileattn._cli import main as _cli


def shrunk(workload):
    shape = workload.shape
    sizes = {"seq_q": min(shape.seq_q, 40), "seq_k": 40, "batch": min(shape.batch, 2)}
    return replace(workload, shape=replace(shape, **sizes))


DECODE = shrunk(SUITES["fp8-cache"]["b16-k4096"])
FORWARD = shrunk(SUITES["fp8-forward"]["llama8b-8k"])
each_kind = pytest.mark.parametrize("workload", [DECODE, FORWARD], ids=["kv", "qkv"])

pytestmark = pytest.mark.usefixtures("quick_timing")


@pytest.mark.parametrize("suite", FP8_SUITES)
def test_every_workload_passes_the_check_on_the_cpu(suite):
    for name, workload in SUITES[suite].items():
        for result in measure(shrunk(workload), [DEFAULT, BATCH_INVARIANT], NumPyHarness()):
            assert result.status == "ok", (name, result.note)
            assert result.error < 1e-2  # the CPU rounds nothing to e4m3


@each_kind
@pytest.mark.usefixtures("gpu")
def test_a_driver_is_enough(workload):
    [result] = measure(workload, [DEFAULT], DeviceArrayHarness())
    assert result.status == "ok", result.note


@each_kind
def test_the_check_notices_scales_that_are_mixed_up(monkeypatch, workload):
    function = "attention_paged" if workload.features.page_size else "attention"
    attention = getattr(tileattn, function)

    def mixed_up(*inputs, k_scale, v_scale, **options):
        return attention(*inputs, k_scale=v_scale, v_scale=k_scale, **options)

    monkeypatch.setattr(tileattn, function, mixed_up)
    assert measure(workload, [DEFAULT], NumPyHarness())[0].status == "wrong"


def test_bytes_are_counted_as_they_are_stored():
    assert 2 * SUITES["fp8-cache"]["b64-k4096"].kv_bytes == SUITES["decode"]["b64-k4096"].kv_bytes
    for workload in (DECODE, FORWARD):
        assert workload.input_bytes == sum(each.nbytes for each in NumPyHarness().inputs(workload))


def like_flash_attn_3(q, k, v, *, causal, cache_seqlens=None, page_table=None, **descales):
    assert q.dtype == k.dtype == v.dtype
    assert {scale.shape for scale in descales.values()} == {(len(q), k.shape[2])}
    options = {f"{name}_scale": descales[f"{name}_descale"] for name in "qkv"} | {"causal": causal}
    if page_table is None:
        return tileattn.attention(q, k, v, **options)
    return tileattn.attention_paged(
        q, k, v, seqlens_k=cache_seqlens, page_table=page_table, **options
    )


@each_kind
def test_only_flash_attention_3_is_a_peer(monkeypatch, torch_harness, workload):
    functions = dict.fromkeys(["flash_attn_func", "flash_attn_with_kvcache"], like_flash_attn_3)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", types.SimpleNamespace(**functions))
    contenders = [DEFAULT, *(Contender(name, "peer") for name in PEERS)]
    results = {each.contender.name: each for each in measure(workload, contenders, torch_harness)}
    own, peer = results.pop("tileattn"), results.pop("flash-attn-3")
    assert own.status == peer.status == "ok", (own.note, peer.note)
    assert ("queries were rounded" in peer.note) == (peer.error > 1e-2) == (workload is DECODE)
    outcomes = {(each.status, each.note) for each in results.values()}
    assert outcomes == {("skipped", "it has no counterpart of fp8")}


@pytest.mark.parametrize(("fp8", "dtype"), [("kv", "fp32"), ("qkv", "bf16")])
def test_a_shape_can_be_fp8(bench, fp8, dtype):
    line = f"--device cpu --peers none --format json --shape 1,20,2,32 --sinks --fp8 {fp8}"
    [record] = json.loads(bench(line).out)
    assert (record["dtype"], record["features"], record["status"]) == (
        dtype,
        f"sinks fp8={fp8}",
        "ok",
    )


def test_a_pattern_must_ask_for_the_fp8_suites(bench):
    assert "fp8" not in bench("--list --only d128-causal-*").out
    assert bench("--list --only fp8*/llama*").out.splitlines() == [
        "fp8-forward/llama8b-8k  (2, 8192, 32, 128) bf16 kv_heads=8 causal fp8=qkv",
    ]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--backward", "it has e4m3 inputs"),
        ("--sweep", "it has e4m3 inputs"),
        ("--dtype fp16", "its output is bf16"),
    ],
)
def test_options_that_do_not_apply_are_refused(bench, option, reason):
    assert reason in bench(f"--list --suite fp8-forward {option}", status=1).err
    assert "fp8-forward" not in bench(f"--list {option}").out


def test_the_dtype_e4m3_is_that_of_all_three_inputs(bench):
    lines = bench("--list --only classic/s512 --shape 1,8,2,64 --dtype e4m3").out.splitlines()
    assert [line.split()[-2:] for line in lines] == [["bf16", "fp8=qkv"]] * 2
    for option in ("--accuracy", "--fp8 kv"):
        assert f"cannot be combined with {option}" in bench(f"--dtype e4m3 {option}", status=1).err


@pytest.mark.usefixtures("gpu")
def test_an_e4m3_config_runs_on_e4m3_inputs(capsys):
    if _core.Gpu.present(0).architecture != "sm_90a":
        pytest.skip("only Hopper has e4m3 configs")
    config = str(tileattn.configs("hopper", dtype="e4m3", d_head=128)[0])
    options = ["--shape", "1,70,1,128", "--peers", "none", "--format", "json", "--config", config]
    assert _cli.main(["bench", *options]) == 0
    record = json.loads(capsys.readouterr().out)[-1]
    assert (record["features"], record["config"], record["status"]) == ("fp8=qkv", config, "ok")
