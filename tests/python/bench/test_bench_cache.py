"""The workloads of ``tileattn bench`` that have a KV cache."""

import csv
import io
import sys
import types

import numpy as np
import pytest

import tileattn
from tileattn import _core
from tileattn._bench.contenders import BATCH_INVARIANT, DEFAULT, Contender
from tileattn._bench.harness import DeviceArrayHarness, NumPyHarness
from tileattn._bench.measure import measure
from tileattn._bench.suites import SUITES
from tileattn._bench.workloads import Features, Workload, self_attention
from tileattn._cli import main as _cli
from tileattn._ops.shape import Shape


def cached(batch, seq_q, seq_k, **features):
    shape = Shape("fp16", batch, seq_q, seq_k, 4, 2, 64, causal=True)
    return Workload(shape, Features(page_size=16, **features))


SMALL = {
    "decode": cached(3, 1, 70),
    "ragged": cached(3, 1, 300, seqlens_k=(300, 1, 33)),
    "speculative": cached(2, 4, 48),
    "prefill": cached(1, 40, 40),
    "mixed": cached(3, 40, 40, seqlens_q=(40, 1, 1)),
}


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(_core, "median_seconds", lambda bursts: [run(1) for run in bursts])
    monkeypatch.setattr("tileattn._bench.measure._MOST_INPUT_SETS", 2)


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs a small suite, and gives its table and its records by workload and contender."""
    monkeypatch.setitem(SUITES, "serving", SMALL | {"dense": self_attention(1, 40, 4, 64)})

    def run(line):
        status = _cli.main(["bench", "--suite", "serving", "--format", "csv", *line.split()])
        output = capsys.readouterr()
        assert status == 0, output
        rows = csv.DictReader(io.StringIO(output.out))
        return output.err, {(row["workload"].split("/")[1], row["contender"]): row for row in rows}

    return run


def statuses(workload, harness, *contenders):
    return [result.status for result in measure(workload, list(contenders), harness)]


def test_every_page_is_used_once_and_out_of_order():
    table = SMALL["ragged"].page_table()
    used = [*table[0], *table[1, :1], *table[2, :3]]
    assert used != sorted(used) == list(range(SMALL["ragged"].input_sizes[1][0]))


def test_work_is_counted_by_each_requests_own_lengths():
    assert SMALL["ragged"].flops == 4 * 4 * 64 * 334
    assert SMALL["ragged"].kv_bytes == 334 * 2 * 64 * 2 * 2
    serving = SUITES["serving"]
    assert serving["mixed"].flops == serving["mixed-chunk"].flops + serving["mixed-decodes"].flops
    assert serving["prefill-paged"].flops == serving["prefill-dense"].flops


@pytest.mark.parametrize("name", SMALL)
def test_numpy_is_enough(name):
    assert statuses(SMALL[name], NumPyHarness(), DEFAULT, BATCH_INVARIANT) == ["ok", "ok"]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", ["ragged", "mixed"])
def test_a_driver_is_enough(name):
    results = measure(SMALL[name], [DEFAULT, BATCH_INVARIANT], DeviceArrayHarness())
    assert [result.status for result in results] == ["ok", "ok"]
    for result in results:
        assert any("decode" in symbol for symbol in result.kernels.symbols), result


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    ("argument", "damage"), [("page_table", np.sort), ("seqlens_k", lambda lengths: lengths - 1)]
)
def test_the_check_notices_wrong_keys(monkeypatch, name, argument, damage):
    def misled(*inputs, attention=tileattn.attention_paged, **options):
        return attention(*inputs, **options | {argument: damage(options[argument])})

    monkeypatch.setattr(tileattn, "attention_paged", misled)
    assert statuses(SMALL[name], NumPyHarness(), DEFAULT) == ["wrong"]


@pytest.mark.parametrize(
    ("function", "workload"),
    [("attention_paged", SMALL["decode"]), ("attention", Workload(SMALL["decode"].shape))],
)
def test_only_the_invariant_contender_asks_for_it(monkeypatch, function, workload):
    asked, attention = [], getattr(tileattn, function)

    def attend(*inputs, **options):
        asked.append(options["batch_invariant"])
        return attention(*inputs, **options)

    monkeypatch.setattr(tileattn, function, attend)
    measure(workload, [DEFAULT, BATCH_INVARIANT], NumPyHarness())
    assert asked[:2] == [False, True]


def like_flash_attn_2(q, k, v, *, cache_seqlens, causal):
    return tileattn.attention_paged(q, k, v, seqlens_k=cache_seqlens, causal=causal)


def like_flash_attn_3(q, k, v, *, cache_seqlens, page_table, max_seqlen_q=None, **options):
    if "cu_seqlens_q" in options:
        assert max_seqlen_q == options["cu_seqlens_q"].diff().max()
    options |= {"seqlens_k": cache_seqlens, "page_table": page_table}
    return tileattn.attention_paged(q, k, v, **options)


RUNS = {
    "torch-sdpa": {"decode", "prefill"},
    "torch-fa2": {"decode", "prefill", "speculative"},
    "flash-attn-2": SMALL.keys() - {"mixed"},
    "flash-attn-3": SMALL.keys(),
}


def like_torchs_operator(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, **_):
    assert (cu_q, cu_k, max_q, max_k, dropout_p) == (None, None, q.shape[1], k.shape[1], 0)
    return [tileattn.attention(q, k, v, causal=is_causal)]


@pytest.mark.parametrize("peer", RUNS)
def test_a_peer_gets_the_same_keys_or_sits_out(monkeypatch, torch_harness, peer):
    mocks = {"flash_attn": like_flash_attn_2, "flash_attn_interface": like_flash_attn_3}
    for module, function in mocks.items():
        package = types.SimpleNamespace(flash_attn_with_kvcache=function)
        monkeypatch.setitem(sys.modules, module, package)
    aten = sys.modules["torch"].ops.aten
    monkeypatch.setattr(aten, "_flash_attention_forward", like_torchs_operator)
    for name, workload in SMALL.items():
        expected = "ok" if name in RUNS[peer] else "skipped"
        assert statuses(workload, torch_harness, Contender(peer, "peer")) == [expected], name


def test_decodes_are_reported_by_bandwidth(bench):
    table, rows = bench("--device cpu --peers none --batch-invariant")
    assert "KV TB/s" in table
    assert "page_size=16 seqlens_k=1..300" in table
    assert {name for name, who in rows if who == "batch-invariant"} == {*SMALL, "dense"}
    with_bandwidth = {name for (name, _), row in rows.items() if row["kv_tb_per_s"]}
    assert with_bandwidth == {"decode", "ragged", "speculative"}
    row = rows["ragged", "tileattn"]
    kv_bytes = float(row["kv_tb_per_s"]) * float(row["microseconds"]) * 1e6
    assert kv_bytes == pytest.approx(SMALL["ragged"].kv_bytes, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_a_cache_is_timed_in_a_graph(bench):
    _, rows = bench("--peers torch-fa2 --batch-invariant")  # fails if a result of ours does
    assert rows["decode", "torch-fa2"]["status"] == rows["prefill", "torch-fa2"]["status"] == "ok"
