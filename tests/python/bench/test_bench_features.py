"""The features of ``tileattn bench``'s workloads: their FLOPs, their check and their peers."""

import math
import sys
import types
from dataclasses import replace

import pytest

import tileattn
from tileattn import _core
from tileattn._bench.contenders import DEFAULT, Contender
from tileattn._bench.harness import DeviceArrayHarness, NumPyHarness
from tileattn._bench.measure import measure
from tileattn._bench.suites import SUITES
from tileattn._bench.workloads import Features, Workload, self_attention
from tileattn._ops.shape import Shape


def small(causal=False, **features):
    batch = 1 if "packed" in features else 2
    return self_attention(batch, 40, 4, 32, causal, kv_heads=2, dtype="fp16", **features)


# By the argument that carries the feature.
SMALL = {
    "causal": small(causal=True),
    "window": small(window=(7, None)),
    "softcap": small(softcap=1.5),
    "alibi_slopes": small(alibi=True),
    "sinks": small(sinks=True),
    "bias": small(bias=True),
    "mask": small(mask="random"),
}
OTHERS = {
    "packed": small(causal=True, packed=(9, 1, 30)),
    "packed window": small(packed=(25, 15), window=(3, 2)),
    "padding": small(mask="padding"),
    "key_range": small(key_range=True),
    "ragged tiles": self_attention(65, 70, 4, 32, dtype="fp16", key_range=True),
    "dim_v": small(dim_v=16),
    "wide": self_attention(1, 20, 1, 512),
}
ALL = SMALL | OTHERS


@pytest.fixture(autouse=True)
def _one_pass(monkeypatch):
    monkeypatch.setattr(_core, "median_seconds", lambda bursts: [run(1) for run in bursts])


@pytest.fixture(params=["numpy", "torch"])
def harness(request):
    return NumPyHarness() if request.param == "numpy" else request.getfixturevalue("torch_harness")


def result_of(workload, harness, contender=DEFAULT):
    (result,) = measure(workload, [contender], harness)
    return result


@pytest.mark.parametrize(
    ("seq_q", "causal", "features", "pairs"),
    [
        (6, True, Features(window=(2, 4)), 1 + 2 + 3 + 3 + 3 + 3),
        (6, False, Features(window=(1, 1)), 2 + 3 + 3 + 3 + 3 + 2),
        (2, False, Features(window=(1, None)), 3 + 2),
        (9, False, Features(window=(None, 1)), 0 + 0 + 1 + 2 + 3 + 4 + 5 + 6 + 6),
        (6, False, Features(packed=(2, 1, 3)), 4 + 1 + 9),
        (6, True, Features(packed=(2, 1, 3)), 3 + 1 + 6),
        (6, False, Features(mask="random"), 36),
        (9, False, Features(window=(10**10, 10**10)), 54),
    ],
)
def test_flops_count_the_visible_pairs(seq_q, causal, features, pairs):
    workload = Workload(Shape("bf16", 1, seq_q, 6, 5, 1, 16, causal), replace(features, dim_v=8))
    assert workload.flops == 2 * 5 * pairs * (16 + 8)


def test_the_suites_features_are_all_tried_here():
    def names(workloads):
        return {name for workload in workloads.values() for name in workload.features.names}

    assert names(SUITES["features"] | SUITES["models"]) == names(ALL)


@pytest.mark.parametrize("name", ALL)
def test_the_check_accepts_the_library(harness, name):
    result = result_of(ALL[name], harness)
    assert result.status == "ok", result


@pytest.mark.parametrize("name", SMALL)
def test_the_check_notices_a_feature_that_is_ignored(monkeypatch, name):
    def forgetful(*inputs, attention=tileattn.attention, **options):
        del options[name]
        return attention(*inputs, **options)

    monkeypatch.setattr(tileattn, "attention", forgetful)
    assert result_of(SMALL[name], NumPyHarness()).status == "wrong"


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", ["window", "ragged tiles", "mask", "dim_v", "packed"])
def test_a_driver_is_enough(monkeypatch, name):
    monkeypatch.setattr("tileattn._bench.measure._MOST_INPUT_SETS", 2)
    result = result_of(ALL[name], DeviceArrayHarness())
    assert result.status == "ok", result
    (forward,) = (symbol for symbol in result.kernels.symbols if "_forward_" in symbol)
    is_tiled = name in ("ragged tiles", "packed")  # the others go to the short family
    assert result.kernels.config == (tileattn.Config.parse(forward) if is_tiled else None)


def like_flash_attn(q, k, v, *packing, window_size=(-1, -1), **options):
    options["window"] = tuple(None if side == -1 else int(side) for side in window_size)
    if not packing:
        return tileattn.attention(q, k, v, **options)
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = packing
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    return tileattn.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)


def like_torchs_operator(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **sides):
    packing = () if cu_q is None else (cu_q, cu_k, max_q, max_k)
    assert packing or (max_q, max_k) == (q.shape[1], k.shape[1])
    assert (dropout, debug) == (0, False)
    window = [sides.get(f"window_size_{side}", -1) for side in ("left", "right")]
    return (like_flash_attn(q, k, v, *packing, causal=causal, window_size=window),) * 5


@pytest.fixture
def gpu_peers_on_the_cpu(monkeypatch):
    """PyTorch's operator keeps its real signature, and only gains a kernel for the CPU."""
    torch = pytest.importorskip("torch")
    package = types.SimpleNamespace(
        flash_attn_func=lambda q, k, v, **options: like_flash_attn(q, k, v, **options),
        flash_attn_varlen_func=like_flash_attn,
    )
    for module in ("flash_attn", "flash_attn_interface"):
        monkeypatch.setitem(sys.modules, module, package)
    operators = torch.library.Library("aten", "IMPL")
    operators.impl("_flash_attention_forward", like_torchs_operator, "CPU")
    yield package
    operators._destroy()


FLASH = {"causal", "window", "packed", "packed window"}
RUNS = {
    "torch-fa2": FLASH,
    "flash-attn-2": FLASH | {"softcap", "alibi_slopes"},
    "flash-attn-3": FLASH | {"softcap", "dim_v"},
    "torch-sdpa": {"causal", "bias", "mask", "padding", "dim_v", "wide"},
}


@pytest.mark.usefixtures("gpu_peers_on_the_cpu")
@pytest.mark.parametrize("peer", RUNS)
def test_a_peer_is_right_or_says_what_it_lacks(torch_harness, peer):
    for name, workload in ALL.items():
        result = result_of(workload, torch_harness, Contender(peer, "peer"))
        assert result.status == ("ok" if name in RUNS[peer] else "skipped"), result
        if result.status == "skipped":
            assert any(word in result.note for word in [*workload.features.names, "head dims"])


def test_a_peer_built_without_a_feature_is_skipped(torch_harness, gpu_peers_on_the_cpu):
    def refuse(*inputs, **options):
        raise RuntimeError("This flash attention build does not support tanh softcapping.")

    gpu_peers_on_the_cpu.flash_attn_func = refuse
    result = result_of(SMALL["softcap"], torch_harness, Contender("flash-attn-3", "peer"))
    assert result.status == "skipped"
    assert "softcapping" in result.note


def backward_of(workload, **more):
    return replace(workload, features=replace(workload.features, backward=True, **more))


def test_the_backward_counts_two_and_a_half_forwards():
    assert backward_of(ALL["dim_v"]).flops == 2.5 * ALL["dim_v"].flops


UNEVEN = {
    "queries without a key": Workload(Shape("bf16", 2, 50, 9, 2, 1, 16, True)),
    "keys that underflow": Workload(
        Shape("fp16", 1, 3, 900, 8, 8, 16, False), Features(alibi=True)
    ),
}


@pytest.mark.parametrize("name", ALL | UNEVEN)
@pytest.mark.parametrize("scores", [500, 2**22], ids=["some rows", "all rows"])
def test_the_check_accepts_the_librarys_gradients(monkeypatch, torch_harness, name, scores):
    monkeypatch.setattr("tileattn._bench.checks._SCORES_OF_A_KV_HEAD", scores)
    result = result_of(backward_of((ALL | UNEVEN)[name]), torch_harness)
    assert result.status == "ok", result


@pytest.mark.parametrize("damage", [0, math.nan])
@pytest.mark.parametrize("gradient", range(3), ids=list("qkv"))
def test_the_check_notices_one_wrong_row_of_a_gradient(
    monkeypatch, torch_harness, gradient, damage
):
    def damaged(values):
        values[-1, 700, -1] = damage

    def attend(*inputs, attention=tileattn.attention, **options):
        inputs[gradient].register_hook(damaged)
        return attention(*inputs, **options)

    monkeypatch.setattr(tileattn, "attention", attend)
    workload = backward_of(self_attention(2, 1000, 2, 16, causal=True))
    assert result_of(workload, torch_harness).status == "wrong"


@pytest.mark.parametrize("block", [0, 5, 15])
def test_the_sampled_check_notices_a_query_block_left_out(monkeypatch, torch_harness, block):
    """The block still gets its d_q, but adds nothing to d_k and d_v."""
    torch, rows = sys.modules["torch"], slice(64 * block, 64 * (block + 1))

    def attend(q, k, v, attention=tileattn.attention, **options):
        out = attention(q, k, v, **options)
        part = attention(q[:, rows], k.detach(), v.detach(), **options)
        return torch.cat([out[:, : rows.start], part, out[:, rows.stop :]], dim=1)

    monkeypatch.setattr("tileattn._bench.checks._SCORES_OF_A_KV_HEAD", 16 * 1024)
    workload = backward_of(self_attention(1, 1024, 2, 16))
    assert result_of(workload, torch_harness).status == "ok"
    monkeypatch.setattr(tileattn, "attention", attend)
    assert result_of(workload, torch_harness).status == "wrong"


def test_the_backward_is_timed_on_the_whole_gradient(monkeypatch, torch_harness):
    rows_used = []

    def attend(*inputs, attention=tileattn.attention, **options):
        out = attention(*inputs, **options)
        out.register_hook(lambda d_out: rows_used.append(int(d_out[0, :, 0].any(dim=1).sum())))
        return out

    monkeypatch.setattr("tileattn._bench.checks._SCORES_OF_A_KV_HEAD", 400)
    monkeypatch.setattr(tileattn, "attention", attend)
    assert result_of(backward_of(small()), torch_harness).status == "ok"
    assert rows_used == [5, 40]


@pytest.mark.usefixtures("gpu_peers_on_the_cpu")
@pytest.mark.parametrize("peer", ["flash-attn-2", "flash-attn-3", "torch-sdpa"])
def test_a_peers_gradients_are_right(torch_harness, peer):
    for name in RUNS[peer]:
        result = result_of(backward_of(ALL[name]), torch_harness, Contender(peer, "peer"))
        assert result.status == "ok", result


@pytest.mark.usefixtures("gpu_peers_on_the_cpu")
def test_determinism_is_asked_of_all_that_offer_it(monkeypatch, torch_harness):
    torch, asked = sys.modules["torch"], []

    def attend(*inputs, attention=tileattn.attention, **options):
        asked.append((options["deterministic"], torch.are_deterministic_algorithms_enabled()))
        return attention(*inputs, **options)

    monkeypatch.setattr(tileattn, "attention", attend)
    contenders = [DEFAULT, Contender("flash-attn-2", "peer"), Contender("torch-cudnn", "peer")]
    results = measure(backward_of(small(), deterministic=True), contenders, torch_harness)
    assert [result.status for result in results] == ["ok", "ok", "skipped"]
    assert asked == [(True, True)] * 2
    assert not torch.are_deterministic_algorithms_enabled()
