"""The backward's sizes, streams, graphs and memory: what only a real GPU shows."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends import newest_family, packed_inputs, random_inputs, seeded_attention
from features import ALL_TRAINING_FEATURES, draw_options
from reference import dropout_keeps, judge_gradients
from test_gpu import captured, count_differences, normal, require_gibibytes

import tileattn

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

NAMES = ("d_q", "d_k", "d_v")


def differentiate(q, k, v, d_out, **options):
    """Both directions on the current stream, from leaves of their own."""
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    return torch.autograd.grad(seeded_attention(*inputs, **options), inputs, d_out)


def judge_tensors(cuda, tensors, gradients, **options):
    """`tensors` are q, k, v and d_out."""
    actual = dict(zip(NAMES, map(cuda.download, gradients), strict=True))
    judge_gradients(*map(cuda.download, tensors), actual, **options)


class Training:
    """A deterministic step with far more tiles than the GPU has SMs."""

    SAMPLES, LONGEST = 24, 900

    def __init__(self, kind, family, dim=64):
        self.kind, self.family = kind, family
        self.tensors = [normal(self.SAMPLES, self.LONGEST, heads, dim) for heads in (8, 2, 2, 8)]
        self.offsets = torch.zeros(self.SAMPLES + 1, dtype=torch.int32, device="cuda")
        self.draw()

    def draw(self):
        for tensor in self.tensors:
            tensor.normal_()
        self.offsets[1:] = torch.randint(self.LONGEST + 1, (self.SAMPLES,), device="cuda").cumsum(0)

    def __call__(self):
        tensors, options = self.tensors, {"causal": self.kind != "full"}
        if self.kind == "window":
            options["window"] = (300, 0)
        if self.kind == "packed":
            tensors = [tensor.flatten(0, 1) for tensor in tensors]
            options |= {"cu_seqlens_q": self.offsets, "cu_seqlens_k": self.offsets}
        return differentiate(*tensors, **options, deterministic=True, config=self.family)


DENSE_AND_PACKED = pytest.mark.parametrize("kind", ["full", "packed"])


def count_differences_in_repeats(step):
    first, differences = step(), 0
    for _ in range(200):
        again = step()
        differences += count_differences(again, first)
        for gradient in again:
            gradient.fill_(torch.nan)  # or a skipped tile would show an earlier call's result
    return differences


@pytest.mark.parametrize(
    ("kind", "dim"),
    [("full", 64), ("window", 64), ("packed", 64), ("causal", 128), ("causal", 256)],
)
def test_deterministic_repeats_are_bitwise_equal(family, kind, dim):
    assert count_differences_in_repeats(Training(kind, family, dim)) == 0


@pytest.mark.parametrize("bias_shape", [(4, 700, 700), (4, 1, 1, 700)], ids=str)
def test_deterministic_repeats_with_all_features_are_bitwise_equal(cuda, family, bias_shape):
    inputs = random_inputs("fp16", batch=4, seq_q=700, seq_k=700, heads=4, kv_heads=1, dim=128)
    options = cuda.place_options(draw_options(ALL_TRAINING_FEATURES, *inputs))
    options["bias"] = normal(*bias_shape).half()
    sources = [*map(cuda.place, inputs), options["bias"], options["sinks"]]
    sources = [tensor.requires_grad_() for tensor in sources]
    results = seeded_attention(*sources[:3], **options, return_lse=True, config=family)
    upstream = [*map(torch.randn_like, results)]

    def step():
        return torch.autograd.grad(results, sources, upstream, retain_graph=True)

    assert count_differences_in_repeats(step) == 0


@pytest.mark.parametrize(
    ("batch", "length", "dim", "deterministic"),
    [(12, 1100, 128, False), (12, 1100, 128, True), (12, 500, 192, False), (3, 2100, 192, False)],
)
def test_many_more_tiles_than_the_gpu_has_room_for(
    cuda, family, causal, batch, length, dim, deterministic
):
    tensors = [normal(batch, length, heads, dim) for heads in (16, 8, 8, 16)]
    gradients = differentiate(*tensors, causal=causal, deterministic=deterministic, config=family)
    for sample, kv_head in [(0, 0), (batch // 2, 3), (batch - 1, 7)]:

        def group(tensor, sample=sample, kv_head=kv_head):
            return tensor[sample, None].unflatten(2, (8, -1))[:, :, kv_head]

        judge_tensors(cuda, map(group, tensors), map(group, gradients), causal=causal)


@DENSE_AND_PACKED
def test_graph_replays_with_new_data_and_lengths(kind, family):
    step = Training(kind, family)
    graph, replayed = captured(step)
    for _ in range(3):
        step.draw()
        graph.replay()
        assert count_differences(replayed, step()) == 0


def test_each_replay_draws_a_new_mask_for_both_directions(family):
    q = torch.zeros(2, 64, 3, 64, dtype=torch.bfloat16, device="cuda")
    identity = torch.eye(64, dtype=q.dtype, device="cuda")[:, None].expand_as(q).contiguous()

    def masks():
        v = identity.detach().requires_grad_()
        out = tileattn.attention(q, q, v, dropout=0.5, config=family)
        [d_v] = torch.autograd.grad(out, v, identity)
        return out.detach(), d_v.transpose(1, 3)

    graph, (forward, backward) = captured(masks)
    earlier = torch.zeros_like(q)
    for _ in range(3):
        graph.replay()
        assert torch.equal(forward, backward)
        assert 0.48 < (forward != earlier).float().mean() < 0.52
        earlier = forward.clone()


def test_runs_on_the_forwards_stream_and_never_waits(family):
    step = Training("packed", family)
    expected = step()
    d_out = step.tensors[3].clone()
    step.tensors[3].zero_()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()  # whatever a new stream needs is allocated now
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)  # a kernel on any other stream would read the zeros
        step.tensors[3].copy_(d_out)
        gradients = step()
        assert not stream.query()
        assert count_differences(gradients, expected) == 0


@DENSE_AND_PACKED
def test_two_threads_on_two_streams(kind, family):
    steps = [Training(kind, family) for _ in range(2)]
    expected = [step() for step in steps]
    torch.cuda.synchronize()

    def differences(step, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)  # until both streams have a queue of work
            return int(sum(count_differences(step(), wanted) for _ in range(20)))

    with ThreadPoolExecutor(2) as pool:
        assert not any(pool.map(differences, steps, expected))


@pytest.mark.huge
def test_past_two_to_the_31_elements(cuda):
    """The families take turns, because a GPU has no room for both at once."""
    require_gibibytes(32)
    many = normal(4100, 128, 32, 128)
    few = normal(4100, 8, 32, 128)
    for family, tensors in itertools.product(
        {newest_family(), "ampere"}, [(many, few, few, many), (few, many, many, few)]
    ):
        gradients = differentiate(*tensors, config=family)
        for sample in (0, 2048, 4095, 4096, 4099):
            parts = [[x[sample, None, :, 31:] for x in each] for each in (tensors, gradients)]
            judge_tensors(cuda, *parts)
        del gradients, parts
        torch.cuda.empty_cache()


@pytest.mark.huge
def test_dropout_past_two_to_the_32_weights(cuda, family):
    """Only the last rows have an upstream gradient, and each shows its mask in a column of d_v."""
    seq, seed = 2**16 + 256, np.array([7])
    q = torch.zeros(1, seq, 1, 64, dtype=torch.bfloat16, device="cuda")
    d_out = torch.zeros_like(q)
    d_out[0, -64:, 0] = torch.eye(64)
    *_, d_v = differentiate(q, q, q, d_out, dropout=0.5, seed=cuda.place(seed), config=family)
    expected = dropout_keeps(seed, 0.5, (1, 1, 64, seq), first_query=seq - 64)
    np.testing.assert_array_equal(cuda.download(d_v[0, :, 0].T) != 0, expected[0, 0])


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_long_sequence_among_thousands_of_one_token(cuda, family, deterministic):
    offsets = cuda.place(np.cumsum([0, *[1] * 2000, 30_000, *[1] * 2000], dtype=np.int32))
    q, _, _, d_out = tensors = [normal(34_000, 2, 64) for _ in range(4)]
    # With no upstream gradient before them, the last rows can be judged as a call of their own.
    rows, keys = slice(31_960, 32_000), slice(2000, 32_000)
    d_out[keys.start : rows.start] = 0
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "deterministic": deterministic}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = differentiate(*tensors, **options, causal=True, config=family)
    # A tile of padding for each sequence passes. Batch × longest would be 3,500 times q.
    assert torch.cuda.max_memory_allocated() - before < 50 * q.nbytes

    for short in (slice(2000), slice(32_000, None)):
        assert torch.equal(gradients[2][short], d_out[short])
    spans = rows, keys, keys, rows
    parts = [
        [x[None, span] for x, span in zip(each, spans, strict=False)]
        for each in (tensors, gradients)
    ]
    judge_tensors(cuda, *parts, causal=True)


@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_beyond_the_grid_limits(cuda, family, batch, heads):
    inputs = random_inputs("bf16", batch=batch, heads=heads, seq_q=2, seq_k=3, dim=32)
    cuda.of_family(family).check_backward(*inputs, causal=True)


def test_more_sequences_than_the_grid_limits(cuda, family):
    (q, k, v), packing = packed_inputs("bf16", [1] * 66_000, heads=1)
    gradients = cuda.of_family(family).run_backward(q, k, v, q, **packing)
    np.testing.assert_array_equal(gradients["d_v"], q)


def test_allocates_only_the_gradients_and_a_workspace():
    inputs = [x.requires_grad_() for x in normal(4, 1024, 3, 16, 64).unbind(2)]
    out = tileattn.attention(*inputs)
    d_out = torch.randn_like(out)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    gradients = torch.autograd.grad(out, inputs, d_out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == len(gradients) + 1
