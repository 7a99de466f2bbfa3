"""What each rank runs under torchrun: `distributed_worker.py CHECK...`."""

import contextlib
import datetime
import gc
import io
import itertools
import runpy
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo  # imported after the group exists, it would hold on to it
import torch.distributed as dist

import tileattn
from tileattn.distributed import _group, _ring, gather, ring_attention, shard, ulysses_attention

METHODS = [ring_attention, ulysses_attention]
LAYOUTS = ["zigzag", "contiguous"]
# ‖error‖ / ‖reference‖
LIMITS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

CASES = [
    {},
    {"causal": True},
    {"causal": True, "tokens": 2, "batch": 1},
    {"causal": True, "kv_heads": 1, "dim_v": 24, "scale": 0.4},
    {"causal": True, "kv_heads": 2, "sinks": True, "return_lse": True},
    {"kv_heads": 3, "softcap": 2.0, "sinks": True, "deterministic": True},
    {"window": (0, 0), "sinks": True},
    {"window": (5, None), "return_lse": True},
    {"window": (None, 0), "kv_heads": 4},
    {"window": [3, 25]},
    {"window": (7, 9), "causal": True, "kv_heads": 6},
    {"slopes": "by head", "dim": 5},
    {"slopes": "by sample", "causal": True, "kv_heads": 2, "sinks": True},
    {"slopes": "by head", "window": (30, 2), "softcap": 3.0, "sinks": True, "return_lse": True},
    {"causal": True, "dtype": torch.float16, "kv_heads": 2, "sinks": True},
]

# Offsets are in hundredths of the whole sequence, so 25, 50 and 75 are the edges of chunks.
DOCUMENTS = [0, 3, 3, 25, 27, 81, 100]
PACKED_CASES = [
    {"documents": DOCUMENTS},
    {"documents": DOCUMENTS, "causal": True, "kv_heads": 2, "dim_v": 24, "return_lse": True},
    {"documents": [0, 100], "causal": True, "max_seqlen": 1},
    {"documents": list(range(0, 101, 2)), "causal": True, "tokens": 38},
    {"documents": [0, 25, 100], "causal": True, "tokens": 2},
    {"documents": [10, 45, 70], "sinks": True, "return_lse": True, "max_seqlen": 31},
    {"documents": [0, 60, 90, 80, 95, 0], "causal": True, "dtype": torch.float16},
    {"documents": [-9, 40, 130], "window": (13, 4), "softcap": 2.0},
    {"documents": DOCUMENTS, "slopes": "by document", "causal": True, "sinks": True},
    {"documents": DOCUMENTS, "slopes": "by head", "dim": 5},
]

# Few, because each combination of features costs a compilation.
GPU_SHAPE = {"dtype": torch.bfloat16, "tokens": 512, "heads": 4, "dim": 64}
GPU_CASES = [
    (ring_attention, "zigzag", {"causal": True, "kv_heads": 2, "return_lse": True}),
    (ring_attention, "contiguous", {"kv_heads": 2}),
    (ring_attention, "zigzag", {"causal": True, "kv_heads": 2, "window": (200, 0), "sinks": True}),
    (ulysses_attention, "zigzag", {"causal": True, "kv_heads": 1, "return_lse": True}),
    (ring_attention, "zigzag", {"causal": True, "kv_heads": 2, "documents": [2, 30, 31, 80, 95]}),
    (ulysses_attention, "zigzag", {"causal": True, "kv_heads": 2, "documents": DOCUMENTS}),
]


def differentiate(attention, tensors, **options):
    """The results and gradients by name."""
    names = [name for name in ("q", "k", "v", "sinks") if name in tensors]
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    options |= {"cu_seqlens": tensors["cu_seqlens"]} if "cu_seqlens" in tensors else {}
    results = attention(**leaves, alibi_slopes=tensors.get("slopes"), **options)
    results = results if options.get("return_lse") else [results]
    found = dict(zip(["out", "lse"], results, strict=False))
    # Through a scalar, because explicit output gradients make torch import SymPy, which is slow.
    loss = sum((result * tensors[f"d_{name}"]).sum() for name, result in found.items())
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    found |= {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in found.items()}


def draw(
    ranks, *, dtype=torch.float32, batch=2, tokens=22, heads=12, kv_heads=None, dim=16, dim_v=None,
    sinks=False, slopes=None, documents=None, **options,
):  # fmt: skip
    """A whole problem, the same on every rank, and the options that are left over."""
    torch.manual_seed(0)
    batch = 1 if documents else batch
    seq, kv_heads, dim_v = tokens * ranks, kv_heads or heads, dim_v or dim
    tensors = {
        "q": torch.randn(batch, seq, heads, dim).to(dtype),
        "k": torch.randn(batch, seq, kv_heads, dim).to(dtype),
        "v": torch.randn(batch, seq, kv_heads, dim_v).to(dtype),
        "d_out": torch.randn(batch, seq, heads, dim_v).to(dtype),
        "d_lse": torch.randn(batch, heads, seq),
    }
    if sinks:
        tensors["sinks"] = torch.randn(heads) + 2
    if documents:
        tensors["cu_seqlens"] = torch.tensor(documents, dtype=torch.int32) * seq // 100
    if slopes:
        sequences = len(documents) - 1 if documents else batch
        tensors["slopes"] = torch.rand(heads if slopes == "by head" else (sequences, heads)) / 4
    return tensors, options


def in_one_process(q, k, v, *, cu_seqlens=None, max_seqlen=None, **options):
    if cu_seqlens is None:
        return tileattn.attention(q, k, v, **options)
    results = tileattn.attention_varlen(q[0], k[0], v[0], cu_seqlens, cu_seqlens, **options)
    return [x[None] for x in results] if options.get("return_lse") else results[None]


def widened(tensors):
    return {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}


def sequence_axis(name):
    return 2 if name.endswith("lse") else 1


def sharded(tensors, **place):
    return {
        name: shard(tensor, dim=sequence_axis(name), **place) if tensor.dim() > 2 else tensor
        for name, tensor in tensors.items()
    }


def error_of(actual, expected):
    return float((actual.cpu().float() - expected).norm() / expected.norm())


def errors_of(method, case, *, device="cpu", layout="zigzag", group=None):
    """Against one process that computes in float32 on the CPU."""
    place = {"layout": layout, "group": group}
    tensors, options = draw(dist.get_world_size(group), **case)
    expected = differentiate(in_one_process, widened(tensors), **options)
    mine = sharded({name: tensor.to(device) for name, tensor in tensors.items()}, **place)
    errors = {}
    for name, result in differentiate(method, mine, **options, **place).items():
        dtype = torch.float32 if name in ("lse", "d_sinks") else tensors["q"].dtype
        assert (result.dtype, result.device) == (dtype, mine["q"].device), name
        if name == "d_sinks":
            whole = result.cpu()
            dist.all_reduce(whole, group=group)
        else:
            assert result.is_contiguous(), name
            whole = gather(result, dim=sequence_axis(name), **place)
        assert whole.shape == expected[name].shape, name
        errors[name] = error_of(whole, expected[name])
    return errors


def compare(method, case, **place):
    errors = errors_of(method, case, **place)
    limit = LIMITS[case.get("dtype", torch.float32)]
    assert all(error < limit for error in errors.values()), (method.__name__, case, place, errors)


def small_shards(**case):
    return sharded(draw(dist.get_world_size(), **case)[0])


def check_cases():
    for method, layout, case in itertools.product(METHODS, LAYOUTS, CASES):
        compare(method, case, layout=layout)


def check_documents():
    for method, layout, case in itertools.product(METHODS, LAYOUTS, PACKED_CASES):
        compare(method, {"heads": 4} | case, layout=layout)


def check_documents_stay_apart():
    """Other documents hold NaN, which a hidden score would spread if it were computed."""
    tensors, _ = draw(dist.get_world_size(), documents=[0, 30, 80, 100], heads=4)
    start, end = tensors["cu_seqlens"][1:3].tolist()
    # Scores are about -16, so a block without keys must not offer 0 as a maximum.
    tensors["q"], tensors["k"] = tensors["q"] + 2, tensors["k"] - 2
    for name in "qkv":
        tensors[name][:, :start] = tensors[name][:, end:] = torch.nan
    for method, layout, causal in itertools.product(METHODS, LAYOUTS, [False, True]):
        expected = differentiate(in_one_process, tensors, causal=causal)
        mine = sharded(tensors, layout=layout)
        for name, result in differentiate(method, mine, causal=causal, layout=layout).items():
            whole = gather(result, layout=layout)
            error = error_of(whole[:, start:end], expected[name][:, start:end])
            assert error < LIMITS[torch.float32], (method.__name__, layout, causal, name, error)


def check_gpu(device="cuda"):
    for method, layout, case in GPU_CASES:
        compare(method, GPU_SHAPE | case, layout=layout, device=device)
    # Over gloo no SMs are reserved, so this pretends that the transfers are NCCL's.
    with mock.patch.object(_group.Group, "sends_with_sms", return_value=True):
        compare(ring_attention, GPU_SHAPE | GPU_CASES[0][2], device=device)
    check_precision(device)


def check_gpu_cases_on_the_cpu():
    check_gpu("cpu")


def check_subgroups():
    """Of one, two and three ranks, whose numbers in the group are not their global ones."""
    for partition in ([[0, 2], [1, 3]], [[0], [1, 2, 3]]):
        groups = [dist.new_group(ranks) for ranks in partition]
        other, mine = groups if dist.get_rank() in partition[1] else reversed(groups)
        for method, case in itertools.product(METHODS, [CASES[4], CASES[10], PACKED_CASES[1]]):
            compare(method, case, group=mine)
        with pytest.raises(ValueError, match="only its members"):
            shard(torch.ones(1, 12), group=other)


def check_rounding():
    """A ring is about as exact as one process in the same dtype."""
    case = {"dtype": torch.bfloat16, "tokens": 64, "heads": 4}
    tensors, _ = draw(dist.get_world_size(), **case)
    alone = differentiate(tileattn.attention, tensors)
    exact = differentiate(tileattn.attention, widened(tensors))
    for name, error in errors_of(ring_attention, case).items():
        # Each block's result is rounded, and then their sum: √2 times the error of one rounding.
        assert error < 1.6 * error_of(alone[name], exact[name]), name


def check_precision(device="cpu"):
    """Alike tokens need the unrounded output, and tied huge logits more than the LSE."""
    tensors, _ = draw(dist.get_world_size(), **GPU_SHAPE | {"tokens": 128, "kv_heads": 2})
    alike = {name: tensors[name][:1, :1] + tensors[name] / 4 for name in "qkv"}
    tied = {name: torch.full_like(tensors[name], 4096) for name in "qk"}
    for changed, names, limit in [(alike, ["d_q"], 0.05), (tied, ["out", "d_v"], 0.005)]:
        whole = tensors | changed
        exact = differentiate(
            tileattn.attention, {n: x.float() for n, x in whole.items()}, causal=True
        )
        mine = sharded({name: tensor.to(device) for name, tensor in whole.items()})
        results = differentiate(ring_attention, mine, causal=True)
        for name in names:
            assert (error := error_of(gather(results[name]), exact[name])) < limit, (name, error)


def check_sharding():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    positions = torch.arange(2 * ranks)
    assert shard(positions, dim=0).tolist() == [rank, 2 * ranks - 1 - rank]
    assert shard(positions, dim=-1, layout="contiguous").tolist() == [2 * rank, 2 * rank + 1]
    ids = torch.arange(12 * ranks).reshape(-1, 3).T
    for whole, layout in itertools.product([ids, ids % 3 == 0], LAYOUTS):
        assert torch.equal(gather(shard(whole, layout=layout), layout=layout), whole)
    compare(ring_attention, {"causal": True, "tokens": 7}, layout="contiguous")


def check_autograd():
    tensors = small_shards(kv_heads=2)
    for method in METHODS:
        expected = differentiate(method, tensors, causal=True)
        strided = {
            name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in tensors.items()
        }
        torch.testing.assert_close(differentiate(method, strided, causal=True), expected)

        q, k, v = tensors["q"].clone().requires_grad_(), tensors["k"], tensors["v"]
        out = method(q, k, v, causal=True)
        for _ in range(2):
            (d_q,) = torch.autograd.grad(out, q, tensors["d_out"], create_graph=True)
            assert torch.equal(d_q, expected["d_q"])
        with pytest.raises(RuntimeError, match="no second derivative"):
            d_q.sum().backward()

        # Neither gradient is a dense tensor: one is missing, and the other is a broadcast.
        (d_q,) = torch.autograd.grad(method(q, k, v, return_lse=True)[1].sum(), q)
        only_lse = {"d_out": torch.zeros_like(out), "d_lse": torch.ones_like(tensors["d_lse"])}
        torch.testing.assert_close(
            d_q, differentiate(method, tensors | only_lse, return_lse=True)["d_q"]
        )

        with torch.inference_mode():
            assert torch.equal(method(q, k, v, causal=True), expected["out"])
        with torch.autocast("cpu", torch.bfloat16):
            cast = method(q, k, v.bfloat16())
        assert torch.equal(cast, method(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def check_compile():
    for method, tensors in itertools.product(
        METHODS, [small_shards(), small_shards(documents=DOCUMENTS)]
    ):
        compiled = differentiate(torch.compile(method, backend="eager"), tensors, causal=True)
        torch.testing.assert_close(compiled, differentiate(method, tensors, causal=True))


@contextlib.contextmanager
def recorded_events():
    """The ring's kernels, and the start of and the wait for each transfer, by its dtype."""
    events = []

    def spy(owner, name, describe):
        original = getattr(owner, name)

        def record(*arguments):
            events.append(describe(*arguments))
            return original(*arguments)

        return mock.patch.object(owner, name, record)

    def cargo(tensor):
        assert tensor.is_contiguous()
        return {torch.bfloat16: "keys", torch.float32: "sums"}[tensor.dtype]

    with (
        spy(dist, "batch_isend_irecv", lambda batch: f"send {cargo(batch[0].tensor)}"),
        spy(_group.Transfer, "wait", lambda transfer: f"await {cargo(transfer.received[0])}"),
        spy(_ring.derivatives, "forward_and_save", lambda *_: "kernel"),
        spy(_ring, "backward", lambda *_: "kernel"),
    ):
        yield events


def check_overlap():
    """On four ranks."""
    tensors = small_shards(dtype=torch.bfloat16)
    with recorded_events() as events:
        differentiate(ring_attention, tensors, causal=True)
    forward = 3 * ["send keys", "kernel", "await keys"] + ["kernel"]
    backward = [
        "send keys", "kernel", "await keys",
        "send keys", "kernel", "send sums", "await keys",
        "send keys", "kernel", "await sums", "send sums", "await keys",
        "kernel", "await sums", "send sums",
        "await sums",
    ]  # fmt: skip
    assert events == forward + backward

    with recorded_events() as events:
        ring_attention(*(tensors[name] for name in "qkv"), window=(4, 0), layout="contiguous")
    assert events.count("send keys") == 1
    assert events.count("kernel") == (2 if dist.get_rank() else 1)


def check_reserved_sms():
    """On four ranks. The kernels that run beside a transfer leave it SMs, if it needs any."""
    tensors = small_shards(dtype=torch.bfloat16, documents=DOCUMENTS)

    def counts_of_kernels(**options):
        @contextlib.contextmanager
        def reserve(count):
            events.append(count)
            with tileattn.reserve_sms(count):
                yield
            events.append(0)

        with recorded_events() as events, mock.patch.object(_ring, "reserve_sms", reserve):
            differentiate(ring_attention, tensors, causal=True, **options)
        held = itertools.accumulate(events, lambda a, b: b if isinstance(b, int) else a, initial=0)
        return [count for event, count in zip(events, held, strict=False) if event == "kernel"]

    assert counts_of_kernels() == 8 * [0]
    with mock.patch.object(_group.Group, "sends_with_sms", return_value=True):
        assert counts_of_kernels() == [8, 8, 8, 0, 8, 8, 8, 8]
        assert counts_of_kernels(reserved_sms=3) == [3, 3, 3, 0, 3, 3, 3, 3]


def check_refusals():
    q = torch.ones(1, 4, 4, 8)
    odd, empty, three_heads = q[:, :3], q[:, :0], q[:, :, :3]
    offsets = torch.tensor([0, 3, 8])
    packed = {"cu_seqlens": offsets}
    shared = [
        ({"q": q.numpy()}, TypeError, "q is a numpy.ndarray"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"k": q.half()}, TypeError, "k has dtype"),
        (dict.fromkeys("kv", q.to(torch.float8_e4m3fn)), TypeError, "takes no FP8"),
        ({"q": q[0]}, ValueError, "q must have the 4 axes"),
        ({"k": three_heads, "v": three_heads}, ValueError, "heads"),
        ({"k": q[:, :2], "v": q[:, :2]}, ValueError, "k has 2 tokens"),
        (dict.fromkeys("qkv", odd), ValueError, "needs an even number"),
        (dict.fromkeys("qkv", empty), ValueError, "must not be empty"),
        ({"causal": 1}, TypeError, "causal is 1"),
        ({"deterministic": 1}, TypeError, "deterministic is 1"),
        ({"window": (-1, 0)}, ValueError, "left side is -1"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"sinks": torch.ones(2)}, ValueError, "sinks"),
        ({"sinks": torch.ones(1)}, ValueError, "sinks"),
        ({"alibi_slopes": torch.ones(1)}, ValueError, "alibi_slopes"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "requires grad"),
        ({"config": "volta"}, ValueError, "cannot read config"),
        ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens is a list"),
        ({"cu_seqlens": offsets.float()}, TypeError, "cu_seqlens has dtype"),
        ({"cu_seqlens": offsets[None]}, ValueError, "cu_seqlens has shape"),
        ({"cu_seqlens": offsets[:1]}, ValueError, "at least one document"),
        ({"cu_seqlens": offsets.to("meta")}, ValueError, "cu_seqlens is on meta"),
        (packed | dict.fromkeys("qkv", torch.cat([q, q])), ValueError, "q has a batch of 2"),
        (packed | {"alibi_slopes": torch.ones(3, 4)}, ValueError, "alibi_slopes"),
        (packed | {"max_seqlen": -1}, ValueError, "max_seqlen is -1"),
        (packed | {"max_seqlen": 2.5}, TypeError, "max_seqlen is 2.5"),
        ({"max_seqlen": 8}, ValueError, "cu_seqlens is not"),
        ({"reserved_sms": -1}, ValueError, "reserved_sms is -1"),
        ({"reserved_sms": None}, TypeError, "reserved_sms is None"),
        ({"layout": "striped"}, ValueError, "layout is 'striped'"),
        ({"group": [0, 1]}, TypeError, "group is a list"),
    ]
    sending = dict.fromkeys(["batch_isend_irecv", "all_to_all_single", "all_gather"], mock.Mock())
    with mock.patch.multiple(dist, **sending):
        for method, (change, error, message) in itertools.product(METHODS, shared):
            with pytest.raises(error, match=message):
                method(**dict.fromkeys("qkv", q) | change)
        with pytest.raises(ValueError, match="q has 3 heads"):
            ulysses_attention(three_heads, three_heads, three_heads)
        with pytest.raises(ValueError, match="needs a multiple of"):
            shard(odd)
        with pytest.raises(ValueError, match="dim is 1, but tensor has shape"):
            shard(torch.arange(8))
        with pytest.raises(ValueError, match="needs an even number"):
            gather(odd)
        with pytest.raises(ValueError, match="gather has no gradient"):
            gather(q.clone().requires_grad_())
        with (
            mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
            pytest.raises(ValueError, match=r"q is on cpu, but .* only for cuda"),
        ):
            ring_attention(q, q, q)
    sending["all_gather"].assert_not_called()  # one mock stands for all three


def check_staging():
    """Only gloo takes a GPU's tensors through the host."""
    gpu, host = torch.device("cuda", 1), torch.device("cpu")
    assert _group.Group(None)._wire(gpu) == host
    for backends, wire in [("cuda:nccl", gpu), ("cpu:gloo,cuda:nccl", gpu), ("cpu:gloo", host)]:
        with mock.patch.object(dist, "get_backend_config", return_value=backends):
            assert _group.Group(None)._wire(gpu) == wire
            assert _group.Group(None).sends_with_sms(mock.Mock(device=gpu)) == (wire == gpu)


def check_example():
    """In these processes and their group, which saves a launch."""
    example = Path(__file__).parents[4] / "examples" / "context_parallel.py"
    with (
        mock.patch.object(sys, "argv", [example.name, "--device=cpu", "--tokens-per-rank=32"]),
        mock.patch.object(dist, "init_process_group") as start,
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(example))
    start.assert_called_once_with("gloo")
    agreements = printed.getvalue().count("agrees with one process: True")
    assert agreements == (0 if dist.get_rank() else 2), printed.getvalue()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for check in sys.argv[1:]:
        globals()[f"check_{check}"]()
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed", check, flush=True)
    world = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    gc.collect()
    assert world() is None, "the group lives on, and its threads can abort the process at exit"
