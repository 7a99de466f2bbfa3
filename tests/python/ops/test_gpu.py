"""Sizes, streams, graphs and memory: what only a real GPU shows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends import CuPyBackend, packed_inputs, random_inputs
from reference import judge

import tileattn

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def busy_inputs(dim=64):
    return [normal(4, 1000, 16, dim) for _ in "qkv"]


def require_gibibytes(count):
    if torch.cuda.mem_get_info()[0] < count * 2**30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


def judge_part(cuda, tensors, sample, head, rows=slice(None), **per_score):
    """Judges one head of one sample of (q, k, v, out, lse), which is not causal."""
    q, k, v, out = (tensor[sample, None, :, head, None] for tensor in tensors[:4])
    lse = tensors[4][sample, None, head, None, rows]
    options = {name: cuda.download(x[sample, head, rows]) for name, x in per_score.items()}
    judge(*map(cuda.download, (q[:, rows], k, v, out[:, rows], lse)), **options)


def judge_causal_rows(cuda, tensors, ends):
    """Judges the four rows before each of `ends` in (q, k, v, out, lse)."""
    q, k, v, out, lse = tensors
    for end in ends:
        rows = slice(end - 4, end)
        parts = (q[:, rows], k[:, :end], v[:, :end], out[:, rows], lse[..., rows])
        judge(*map(cuda.download, parts), causal=True)


class RaggedBatch:
    """Samples of very different lengths, with far more tiles than the GPU has SMs."""

    SAMPLES, LONGEST = 96, 600

    def __init__(self, kind, family):
        self.packed, self.family = kind == "packed", family
        self.inputs = [normal(self.SAMPLES, self.LONGEST, 8, 64) for _ in "qkv"]
        self.offsets = torch.zeros(self.SAMPLES + 1, dtype=torch.int32, device="cuda")
        self.key_range = torch.zeros(self.SAMPLES, 2, dtype=torch.int32, device="cuda")
        self.draw_lengths()

    def draw_lengths(self):
        lengths = torch.randint(self.LONGEST + 1, (self.SAMPLES,), device="cuda")
        self.offsets[1:], self.key_range[:, 1] = lengths.cumsum(0), lengths

    def __call__(self):
        options = {"causal": True, "return_lse": True, "config": self.family}
        if not self.packed:
            return tileattn.attention(*self.inputs, key_range=self.key_range, **options)
        inputs = (tensor.flatten(0, 1) for tensor in self.inputs)
        return tileattn.attention_varlen(*inputs, self.offsets, self.offsets, **options)


EACH_RAGGED_KIND = pytest.mark.parametrize("kind", ["packed", "key_range"])


def captured(call):
    """A graph of the call, and the results that a replay writes."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def count_differences(results, expected):
    return sum((a != b).sum() for a, b in zip(results, expected, strict=True))


@pytest.mark.huge
def test_past_two_to_the_31_elements(cuda, family):
    require_gibibytes(10)
    x = normal(4100, 128, 32, 128)
    out = torch.full_like(x, torch.nan)
    _, lse = tileattn.attention(x, x, x, out=out, return_lse=True, config=family)
    for sample in (0, 2048, 4095, 4096, 4099):
        judge_part(cuda, (x, x, x, out, lse), sample, 31)

    # The same memory as one long sample, so that a row's own offset passes 2^31.
    q, out = x.view(1, -1, 32, 128), out.view(1, -1, 32, 128).fill_(torch.nan)
    k = q[:, 11::4100]
    _, lse = tileattn.attention(q, k, k, out=out, return_lse=True, config=family)
    judge_part(cuda, (q, k, k, out, lse), 0, 31, rows=slice(-600, None))


@pytest.mark.huge
def test_a_causal_sequence_of_a_million_tokens(cuda, family):
    q, k, v = (normal(1, 2**20 + 3, 1, 32) for _ in "qkv")
    out, lse = tileattn.attention(q, k, v, causal=True, return_lse=True, config=family)
    judge_causal_rows(cuda, (q, k, v, out, lse), ends=(4, 500_001, 2**20 + 3))


@pytest.mark.huge
def test_a_bias_and_a_mask_past_two_to_the_31_elements(cuda, family):
    require_gibibytes(10)
    memory = {"bias": normal(48_000**2)}
    memory["mask"] = memory["bias"] > -1
    # The batch, the head and the row in turn carry the offset past 2^31.
    for batch, heads, seq in [(16, 1, 12_000), (1, 16, 12_000), (1, 1, 48_000)]:
        inputs = [normal(batch, seq, heads, 64) for _ in "qkv"]
        options = {name: flat.view(batch, heads, seq, seq) for name, flat in memory.items()}
        results = tileattn.attention(*inputs, return_lse=True, config=family, **options)
        judge_part(cuda, (*inputs, *results), batch - 1, heads - 1, slice(-40, None), **options)


def test_one_long_sequence_among_thousands_of_one_token(cuda, family):
    lengths = [1] * 2000 + [30_000] + [1] * 2000
    offsets = cuda.place(np.cumsum([0, *lengths], dtype=np.int32))
    q, k, v = (normal(34_000, 2, 128) for _ in "qkv")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = tileattn.attention_varlen(
        q, k, v, offsets, offsets, causal=True, return_lse=True, config=family
    )
    assert torch.cuda.max_memory_allocated() - before < 2 * out.nbytes

    long = slice(2000, 32_000)
    assert all(torch.equal(out[short], v[short]) for short in (slice(2000), slice(32_000, None)))
    parts = [tensor[None, long] for tensor in (q, k, v, out)]
    judge_causal_rows(cuda, (*parts, lse[None, :, long]), ends=(4, 15_001, 30_000))


def test_more_sequences_than_the_grid_limits(cuda, family):
    (q, k, v), packing = packed_inputs("bf16", [1] * 66_000, heads=1)
    out, _ = cuda.run(q, k, v, **packing, config=family)
    np.testing.assert_array_equal(out, v)


def test_a_large_packed_batch(cuda, causal, family):
    lengths = np.random.default_rng(0).integers(400, size=(2, 100))
    inputs, packing = packed_inputs("bf16", *lengths, heads=4, kv_heads=2)
    cuda.check(*inputs, **packing, causal=causal, config=family)


@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_beyond_the_grid_limits(cuda, batch, heads, family):
    inputs = random_inputs("bf16", batch=batch, seq_q=2, seq_k=3, heads=heads, dim=32)
    cuda.check(*inputs, config=family)


@pytest.mark.parametrize("dim", [64, 59])
def test_runs_on_the_current_stream(dim):
    q, k, v = busy_inputs(dim)
    expected = tileattn.attention(q, k, v)
    late_v = torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read the zeros
        assert torch.equal(tileattn.attention(q, k, late_v.copy_(v)), expected)


@pytest.mark.parametrize("dim", [64, 59])
def test_graph_replays_with_new_data(dim):
    inputs = busy_inputs(dim)
    graph, replayed = captured(lambda: tileattn.attention(*inputs, causal=True, return_lse=True))
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        eager = tileattn.attention(*inputs, causal=True, return_lse=True)
        assert all(map(torch.equal, replayed, eager))


@EACH_RAGGED_KIND
def test_graph_replays_with_new_lengths(kind, family):
    batch = RaggedBatch(kind, family)
    graph, replayed = captured(batch)
    for _ in range(3):
        batch.draw_lengths()
        graph.replay()
        assert count_differences(replayed, batch()) == 0


@EACH_RAGGED_KIND
@pytest.mark.parametrize("as_graphs", [False, True], ids=["eager", "graphs"])
def test_ragged_batches_on_two_streams_at_once(kind, family, as_graphs):
    batches = [RaggedBatch(kind, family) for _ in range(2)]
    expected = [batch() for batch in batches]
    graphs = [captured(batch) for batch in batches] if as_graphs else []
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()

    def run(side):
        if not as_graphs:
            return batches[side]()
        graph, results = graphs[side]
        graph.replay()
        return results

    differences = []
    for repeat in range(20):
        for side, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if repeat == 0:
                    torch.cuda._sleep(100_000_000)  # until both streams have a queue of work
                results = run(side)
                differences.append(count_differences(results, expected[side]))
                results[0].fill_(torch.nan)  # the next call is likely to get this memory
    torch.cuda.synchronize()
    assert not any(differences)


@pytest.mark.parametrize("own_streams", [False, True])
def test_two_threads(own_streams):
    problems = [busy_inputs(), busy_inputs()]
    expected = [tileattn.attention(*inputs) for inputs in problems]
    torch.cuda.synchronize()

    def agrees(inputs, wanted):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            results = [tileattn.attention(*inputs) for _ in range(20)]
            return all(torch.equal(result, wanted) for result in results)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(agrees, problems, expected))


def test_repeats_are_bitwise_equal(causal, family):
    inputs = busy_inputs(128)
    first = tileattn.attention(*inputs, causal=causal, return_lse=True, config=family)
    differences = 0
    for _ in range(200):
        again = tileattn.attention(*inputs, causal=causal, return_lse=True, config=family)
        differences += count_differences(again, first)
    assert differences == 0


@EACH_RAGGED_KIND
def test_ragged_repeats_are_bitwise_equal(kind, family):
    batch = RaggedBatch(kind, family)
    first = batch()
    differences = 0
    for _ in range(200):
        again = batch()
        differences += count_differences(again, first)
        again[0].fill_(torch.nan)  # or a skipped tile would show an earlier call's result
    assert differences == 0


def test_allocates_only_the_outputs():
    q, k, v = normal(4, 1024, 3, 16, 64).unbind(2)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    out, lse = tileattn.attention(q, k, v, return_lse=True)
    requested = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    assert requested == out.nbytes + lse.nbytes


@EACH_RAGGED_KIND
def test_an_eager_ragged_call_allocates_only_the_outputs(kind, family):
    batch = RaggedBatch(kind, family)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    results = batch()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == len(results)


def test_refuses_what_the_gpu_lacks():
    x, wide = normal(1, 8, 2, 64), normal(1, 8, 2, 520)
    with pytest.raises(TypeError, match="q has dtype fp32"):
        tileattn.attention(x.float(), x.float(), x.float())
    with pytest.raises(ValueError, match="v has head dim 520"):
        tileattn.attention(wide, wide, wide)
    with pytest.raises(ValueError, match="k is on cpu"):
        tileattn.attention(x, x.cpu(), x)


def test_uses_the_device_of_the_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = busy_inputs()
    out = tileattn.attention(*(tensor.to("cuda:1") for tensor in inputs))
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(out.cpu(), tileattn.attention(*inputs).cpu())


def test_cupy_runs_on_its_current_stream():
    backend = CuPyBackend()
    inputs = random_inputs("fp16")
    q, k, v = map(backend.place, inputs)
    out = tileattn.attention(q, k, v)
    backend.cupy.cuda.Device().synchronize()
    # The graph holds the kernel only if that was launched on this stream.
    with backend.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        tileattn.attention(q, k, v, out=out)
        graph = stream.end_capture()
        out.data.memset_async(0xFF, out.nbytes, stream)
        graph.launch(stream)
        stream.synchronize()
    judge(*inputs, backend.download(out))
