"""``tileattn bench``: its workloads, verdicts, reports and studies."""

import csv
import io
import json
import sys

import numpy as np
import pytest

import tileattn
from tileattn import _core
from tileattn._bench import compare, measure, overheads, peers
from tileattn._bench.suites import SUITES
from tileattn._cli import main as _cli

ON_CPU = "--device cpu --shape 1,40,2,16"
SMALL = "--shape 1,70,1,32"
FP16_32 = str(tileattn.Config(d_head=32))

FAKE_NCU = """
import pathlib, pickle, subprocess, sys

child = subprocess.run(sys.argv[sys.argv.index("--metrics") + 2 :], capture_output=True, text=True)
print("==PROF== Connected to process 7 (/usr/bin/python3)", child.stdout, sep="\\n", end="")
print("==PROF== Disconnected from process 7")
print('"ID","Process ID","Kernel Name","Block Size","Metric Name","Metric Unit","Metric Value"')
metrics = sorted(sys.argv[sys.argv.index("--metrics") + 1].split(","))
timings = pickle.loads(pathlib.Path(sys.argv[-1]).read_bytes())
for n in range(sum(map(bool, timings.values()))):
    for metric, value in zip(metrics, [f"{n + 1},234,567", "n/a", f"4{n}.50"]):
        print(f'"{n}","7","tileattn_ampere_forward","(128, 1, 1)","{metric}","","{value}"')
"""


@pytest.fixture(autouse=True)
def _no_rests(monkeypatch, request):
    """A test that asks for `fair_timing` gets the real thing."""
    monkeypatch.setattr(measure, "_MOST_INPUT_SETS", 2)
    if "fair_timing" not in request.fixturenames:
        monkeypatch.setattr(_core, "median_seconds", lambda bursts: [run(1) for run in bursts])


@pytest.fixture
def fair_timing():
    return _core.median_seconds


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.fixture
def bare_gpu(gpu, without_torch):
    return gpu


@pytest.fixture
def torch_on_gpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")


@pytest.fixture
def records(bench):
    """By contender, for one workload."""

    def run(line, *words, status=0):
        output = bench(line, *words, "--format", "json", status=status)
        return {record["contender"]: record for record in json.loads(output.out)}

    return run


@pytest.fixture
def install_ncu(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "ncu").write_text(f"#!{sys.executable}\n{source}")
        (tmp_path / "ncu").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return install


def statuses(by_contender):
    return {name: record["status"] for name, record in by_contender.items()}


def test_suites_can_be_listed_and_filtered(bench):
    assert len(bench("--list --suite classic dense models").out.splitlines()) == 38
    assert bench(
        "--list --only *docs window1k* d192-v128 random* --dtype fp16"
    ).out.splitlines() == [
        "models/window1k-16k   (1, 16384, 32, 128) fp16 kv_heads=8 causal window=1023,0",
        "models/packed-docs    (1, 16384, 32, 128) fp16 kv_heads=8 causal packed=16",
        "features/random-mask  (2, 8192, 16, 128) fp16 mask=random",
        "features/d192-v128    (2, 8192, 16, 192) fp16 dim_v=128",
    ]
    assert bench("--list --only llama8b* classic/s8192").out.splitlines() == [
        "classic/s8192      (8, 8192, 16, 128) bf16",
        "models/llama8b-8k  (2, 8192, 32, 128) bf16 kv_heads=8 causal",
    ]


def test_flops_agree_with_the_library():
    for suite in ("classic", "dense", "models"):
        for workload in SUITES[suite].values():
            assert workload.features.names or workload.flops == workload.shape.on_gpu().flops


@pytest.mark.usefixtures("fair_timing")
def test_table_sets_tileattn_beside_torch(bench):
    pytest.importorskip("torch")
    table = bench(ON_CPU, "--causal").out
    assert "(1, 40, 2, 16) fp32 causal" in table
    assert "1.00x" in table
    assert "as fast as torch-sdpa (geometric mean of 1)" in table


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("more", ["", "--causal --seq-k 9", "--causal --seq-k 90 --kv-heads 1"])
def test_numpy_is_enough(records, dtype, more):
    assert statuses(records(f"{ON_CPU} --dtype {dtype} {more}")) == {"tileattn": "ok"}


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize(
    ("options", "features"),
    [
        ("--dim-v 16", ""),
        ("--window 0,0 --seq-k 9 --sinks", "window=0,0 sinks"),
        ("--window None,5 --seq-k 90 --alibi", "window=none,5 alibi"),
        ("--softcap 2 --dim-v 24 --causal", "dim_v=24 softcap=2"),
    ],
)
def test_features_reach_the_record(records, options, features):
    record = records(f"{ON_CPU} {options}")["tileattn"]
    assert (record["status"], record["features"]) == ("ok", features)
    assert record["workload"].endswith(features)


@pytest.mark.parametrize("option", ["--window=5", "--window=-1,0", "--softcap=0", "--softcap=nan"])
def test_a_bad_feature_is_explained(capsys, option):
    with pytest.raises(SystemExit):
        _cli.main(["bench", option])
    assert f"{option.partition('=')[2]!r} is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--shape 2,30,4,16 --kv-heads 2 --dtype bf16", "ok"),
        ("--shape 1,1,2,16 --seq-k 50", "ok"),
        ("--shape 1,30,2,16 --seq-k 50", "skipped"),
    ],
)
def test_sdpa_runs_only_where_its_mask_is_ours(records, options, status):
    pytest.importorskip("torch")
    by_contender = records(f"--device cpu --causal {options}")
    assert statuses(by_contender) == {"tileattn": "ok", "torch-sdpa": status}


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("damage", [0, np.nan])
def test_a_wrong_result_is_not_timed_and_fails_the_run(monkeypatch, records, bench, damage):
    def wrong_in_the_last_row(*inputs, attention=tileattn.attention, **options):
        out = attention(*inputs, **options)
        out[-1, -1, -1] = damage
        return out

    monkeypatch.setattr(tileattn, "attention", wrong_in_the_last_row)
    record = records(ON_CPU, "--causal", "--dtype", "bf16", status=1)["tileattn"]
    assert (record["status"], record["microseconds"]) == ("wrong", None)
    assert "WRONG" in bench(ON_CPU, status=1).out


@pytest.mark.parametrize(
    ("attend", "status"), [(lambda q, k, v: v, "wrong"), (lambda q, k, v: q @ k, "failed")]
)
def test_a_bad_peer_does_not_stop_the_run(monkeypatch, records, attend, status):
    pytest.importorskip("torch")
    monkeypatch.setitem(peers.PEERS, "torch-sdpa", peers.Peer("cpu", "torch", lambda *_: attend))
    assert statuses(records(ON_CPU)) == {"tileattn": "ok", "torch-sdpa": status}


@pytest.mark.usefixtures("without_torch")
def test_an_interrupt_keeps_what_was_measured(monkeypatch, bench, tmp_path):
    def interrupted_at_the_second(workload, *others):
        if workload.shape.batch == 2:
            raise KeyboardInterrupt
        return measure.measure(workload, *others)

    monkeypatch.setattr(compare, "measure", interrupted_at_the_second)
    bench(f"{ON_CPU} --shape 2,8,1,8 --output", tmp_path / "kept.csv", status=130)
    printed = bench(f"{ON_CPU} --shape 2,8,1,8 --format csv", status=130).out
    for text in (printed, (tmp_path / "kept.csv").read_text()):
        (row,) = csv.DictReader(io.StringIO(text))
        assert (row["seq_q"], row["status"]) == ("40", "ok")
        assert tileattn.__version__ in row["versions"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--only d1024*", "matches no workload"),
        ("--suite dense --causal", "--causal does not apply to a suite"),
        ("--suite dense --window 0,0", "--window does not apply to a suite"),
        ("--suite cpu --dtype fp16", "no fp16 workload"),
        ("--ladder --device cpu", "--ladder is about the GPU"),
        ("--overheads --ncu", "cannot be combined with --ncu"),
        ("--backward --sweep", "--backward cannot be combined with --sweep"),
        ("--deterministic", "needs --backward"),
        ("--accuracy --suite dense", "--accuracy cannot be combined with --suite"),
        ("--accuracy --causal", "--accuracy cannot be combined with --causal"),
        ("--model gpt2", "--model needs --accuracy"),
        ("--suite decode --backward", "b1-k1024: it has a KV cache, and that is for inference"),
        ("--only mixed --ncu", "--ncu does not apply to serving/mixed"),
        ("--batch-invariant --backward", "--batch-invariant cannot be combined with --backward"),
        ("--only draft-8 --backward", "corners/draft-8: it has a KV cache"),
        ("--suite corners --seed 0", "--seed needs --suite random"),
        ("--saved old.csv", "needs --plot"),
        ("--plot speed.gif", ".png or .svg"),
        ("--output no/such/folder.csv", "there is no folder no/such"),
        ("--device cuda --dtype fp32", "fp32"),
        (f"{ON_CPU} --kv-heads 3", "must divide the 2 heads"),
        (f"{ON_CPU} --peers torch-cudnn", "only with --device cuda"),
    ],
)
def test_bad_options_are_explained(bench, line, cause):
    assert cause in bench(line, status=1).err


def test_a_missing_matplotlib_is_explained_before_any_timing(monkeypatch, bench, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    output = bench(ON_CPU, "--plot", tmp_path / "speed.png", status=1)
    assert "tileattn[plot]" in output.err
    assert not output.out


@pytest.mark.usefixtures("without_torch")
def test_the_backward_needs_torch_except_to_be_listed(bench):
    assert "needs a PyTorch" in bench(ON_CPU, "--backward", status=1).err
    lines = bench("--list --backward").out.splitlines()
    suites = SUITES.keys() - {"decode", "serving", "fp8-cache", "fp8-forward", "latent", "top-k"}
    fit = [each for name in suites for each in SUITES[name].values()]
    assert len(lines) == sum(not each.features.page_size for each in fit)
    assert all(line.endswith(" backward") for line in lines)


@pytest.mark.parametrize("mode", ["--backward", "--backward --deterministic"])
def test_the_backward_is_set_beside_torchs(records, mode):
    pytest.importorskip("torch")
    by_contender = records(f"{ON_CPU} --causal {mode}")
    assert statuses(by_contender) == {"tileattn": "ok", "torch-sdpa": "ok"}
    assert by_contender["tileattn"]["features"] == mode.replace("--", "")


@pytest.mark.gpu
@pytest.mark.usefixtures("torch_on_gpu")
@pytest.mark.parametrize("more", ["", "--deterministic", "--causal --window 63,0"])
def test_the_backward_is_timed_in_a_graph(records, more):
    by_contender = records(f"--shape 2,300,4,64 --backward --peers torch-fa2 {more}")
    assert statuses(by_contender) == {"tileattn": "ok", "torch-fa2": "ok"}
    assert "backward" in by_contender["tileattn"]["kernels"]
    assert "_forward_" not in by_contender["tileattn"]["kernels"]
    assert not by_contender["torch-fa2"]["kernels"]


def test_a_missing_gpu_is_explained(bench):
    if _core.gpu_count():
        pytest.skip("there is a GPU")
    assert "driver" in bench("--device cuda", status=1).err


def test_host_time_is_taken_beside_sdpa(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(overheads, "_CALLS_IN_A_BURST", 1)
    assert [(name, each.features.names) for name, each in overheads.host_times("cpu")] == [
        ("tileattn", []),
        ("tileattn", ["window"]),
        ("tileattn", ["packed"]),
        ("tileattn", ["packed"]),
        ("torch-sdpa", []),
    ]


@pytest.mark.usefixtures("bare_gpu")
class TestWithOnlyADriver:
    def test_configs_join_the_default(self, records):
        by_contender = records(f"{SMALL} --config ampere --config", FP16_32)
        assert statuses(by_contender) == {"tileattn": "ok", "ampere": "ok", "config 2": "ok"}
        assert by_contender["config 2"]["config"] == FP16_32
        assert tileattn.Config.parse(by_contender["tileattn"]["config"]).d_head == 32

    def test_rows_name_their_kernels(self, bench):
        output = bench(f"{SMALL} --dtype fp16 --format json --config", FP16_32)
        for record in json.loads(output.out):
            assert str(tileattn.Config.parse(record["kernels"])) == record["config"]
            assert f"\n    {record['kernels'].removeprefix('tileattn_')}\n" in output.err

    def test_a_decode_has_kernels_but_no_config(self, records):
        record = records("--shape 1,1,2,64 --seq-k 3000 --dtype fp16")["tileattn"]
        assert "decode" in record["kernels"]
        assert (record["status"], record["config"]) == ("ok", "")

    def test_a_config_that_fits_nothing_fails_the_run(self, records):
        by_contender = records(f"{SMALL} --config", tileattn.Config(d_head=64), status=1)
        assert statuses(by_contender) == {"tileattn": "ok", "config 1": "skipped"}

    def test_only_what_the_graph_wrote_counts(self, monkeypatch, records):
        def idle_in_a_graph(q, *others, attention=tileattn.attention, **options):
            return None if q.stream else attention(q, *others, **options)

        monkeypatch.setattr(tileattn, "attention", idle_in_a_graph)
        assert statuses(records(f"{SMALL} --dtype fp16", status=1)) == {"tileattn": "wrong"}

    def test_counters_reach_their_rows(self, install_ncu, records):
        install_ncu(FAKE_NCU)
        misfit = tileattn.Config(d_head=64)
        rows = records(f"{SMALL} --ncu --config", misfit, "--config", FP16_32, status=1).values()
        names = ("tensor_pipe_percent", "bank_conflicts", "l2_hit_percent")
        assert [[row[name] for name in names] for row in rows] == [
            [40.5, 1234567, None],
            [None, None, None],
            [41.5, 2234567, None],
        ]

    @pytest.mark.parametrize(
        ("said", "cause"), [("ERR_NVGPUCTRPERM", "no permission"), ("Bad metric", "Bad metric")]
    )
    def test_a_failing_ncu_costs_no_times(self, install_ncu, bench, said, cause):
        install_ncu(f"raise SystemExit('==ERROR== {said}')")
        output = bench(f"{SMALL} --dtype fp16 --ncu", status=1)
        assert cause in output.err
        assert "(FP16, 32," in output.out

    def test_a_missing_ncu_is_explained(self, monkeypatch, bench, tmp_path):
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        assert "needs Nsight Compute" in bench(f"{SMALL} --ncu", status=1).err

    def test_overheads(self, bench):
        rows = json.loads(bench(f"{SMALL} --overheads --format json").out)
        assert [row["cost"] for row in rows] == ["first call, cold cache", "first call, disk cache"]
        assert all(str(tileattn.Config.parse(row["kernels"])) == row["config"] for row in rows)

    def test_a_first_call_has_the_workloads_features(self, bench):
        plain, capped = (
            json.loads(bench(f"{SMALL} --overheads --format json {more}").out)[0]["kernels"]
            for more in ("", "--softcap 2")
        )
        assert plain != capped

    def test_ladder(self, records):
        by_contender = records(f"{SMALL} --ladder")
        assert statuses(by_contender) == dict.fromkeys(_core.ladder_labels(), "ok")

    def test_sweep(self, bench):
        *_, names, speeds = bench(f"{SMALL} --dtype fp16 --sweep").out.splitlines()
        tiles = [f"{r}x{c}x{w}" for r, w in [(64, 4), (128, 4), (128, 8)] for c in (32, 64, 128)]
        assert sorted(names.split()) == sorted([*tiles, "tileattn"])
        assert speeds.count("*") == 1
        assert "_forward_" in speeds


@pytest.mark.gpu
@pytest.mark.usefixtures("torch_on_gpu", "fair_timing")
def test_torch_peers_share_the_gpu(records):
    line = "--shape 2,256,4,64 --kv-heads 2 --causal --peers torch-fa2,torch-cudnn"
    assert statuses(records(line)) == dict.fromkeys(["tileattn", "torch-fa2", "torch-cudnn"], "ok")
