"""Graphs, streams and sizes of a KV cache: what only a real GPU shows."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends import newest_family
from caches import Cache, judge_paged, random_cache, random_queries

import tileattn

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def prepared(cuda, family, cache, seq_q):
    """q, a call that takes no arguments, and the index tensors that it reads."""
    q, packing = random_queries(cache, seq_q)
    inputs = [*map(cuda.place, (q, cache.k, cache.v))]
    indices = cuda.place_options(cache.paging | packing)
    options = {"causal": True, "return_lse": True, "config": family}
    return q, lambda: tileattn.attention_paged(*inputs, **indices, **options), indices


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_one_graph_serves_new_lengths_and_pages(cuda, family, packed):
    cache = random_cache([3000] * 6)
    q, call, indices = prepared(cuda, family, cache, [40] * 6 if packed else 1)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    for lengths_k, lengths_q in [
        ([3000, 1, 0, 17, 250, 2], [1, 1, 0, 9, 200, 2]),
        ([0] * 6, [0] * 6),
        ([2999, 2000, 1500, 3000, 64, 700], [1] * 6),
        ([5, 5, 3000, 5, 5, 5], [0, 0, 240, 0, 0, 0]),
    ]:
        cache.seqlens_k, cache.page_table = np.int32(lengths_k), np.roll(cache.page_table, 1, 0)
        packing = {"cu_seqlens_q": np.cumsum([0, *lengths_q], dtype=np.int32)} if packed else {}
        for name, values in (cache.paging | packing).items():
            indices[name].copy_(cuda.place(values))
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        judge_paged(q, cache, *map(cuda.download, results), causal=True, **packing)


def test_a_call_sees_what_the_kernels_just_before_it_wrote(cuda):
    """Its kernels start early, and the prefill of a packed batch never waits for the decoding."""
    steps, lengths_q = 40, [1, 30, 1, 1]
    new = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q, k, v = new(steps, 33, 8, 128), new(steps, 33, 2, 128), new(steps, 33, 2, 128)
    offsets = cuda.place(np.cumsum([0, *lengths_q], dtype=np.int32))
    growth, table = offsets.diff(), torch.randperm(4 * 256, device="cuda").int().view(4, 256)
    start = new(2, 4 * 256, 16, 2, 128)

    def serve(pause):
        caches, lengths, outs = start.clone(), torch.full_like(growth, 2000), []
        paging = {"seqlens_k": lengths, "page_table": table}
        for step in range(steps):
            lengths += growth
            pause()
            tileattn.append_kv(*caches, k[step], v[step], cu_seqlens=offsets, **paging)
            pause()
            outs.append(
                tileattn.attention_paged(
                    q[step], *caches, cu_seqlens_q=offsets, causal=True, **paging
                )
            )
            pause()
        return torch.stack(outs)

    expected = serve(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = serve(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(replayed, expected)


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(("keys", "group", "seq_q"), [(300, 4, 1), (2000, 4, 1), (2000, 8, 8)])
def test_lengths_that_change_while_the_decode_kernel_guesses(keys, group, seq_q, dim):
    """The lengths are the output of a slow attention call, which lets the next kernel start."""
    new = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q, (k, v) = new(4, seq_q, 2 * group, dim), new(2, 4, keys, 2, dim)
    lengths = torch.zeros(32, dtype=torch.int32, device="cuda")
    out = lengths.view(torch.float16).view(1, 1, 1, 64)
    zeros = torch.zeros(1, 65536, 1, 64, dtype=torch.float16, device="cuda")
    for bits in torch.randint(keys, (20, 32), dtype=torch.int32, device="cuda"):
        before, values = lengths[:4].clone(), bits.view(torch.float16).expand_as(zeros).contiguous()
        tileattn.attention(
            zeros[:, :1], zeros, values, out=out, config=newest_family(), batch_invariant=True
        )
        actual = tileattn.attention_paged(q, k, v, seqlens_k=lengths[:4], causal=True)
        assert not torch.equal(lengths[:4], before)
        expected = tileattn.attention_paged(q, k, v, seqlens_k=lengths[:4], causal=True)
        assert torch.equal(actual, expected)


def two_mixed_batches(cuda, family):
    return [
        prepared(cuda, family, random_cache(lengths), seq_q)[1]
        for lengths, seq_q in [([9000, 30, 700], [1, 20, 300]), ([100, 6000], [100, 4])]
    ]


def test_two_threads_on_one_stream(cuda, family):
    """Their forward kernels share the stream's tile counter, and do not wait for earlier ones."""
    calls = two_mixed_batches(cuda, family)
    expected = [[call()] * 500 for call in calls]
    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(lambda call: [call() for _ in range(500)], calls)]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("page_size", [1, 5])
def test_repeats_on_scattered_pages_are_bitwise_equal(cuda, family, page_size):
    """The GEMMs read rows that cp.async wrote, with only an mbarrier in between."""
    _, call, _ = prepared(cuda, family, random_cache([9000, 4000], page_size), [1000, 300])
    torch.testing.assert_close([call() for _ in range(200)], [call()] * 200, rtol=0, atol=0)


def test_two_streams_at_once(cuda, family):
    calls = two_mixed_batches(cuda, family)
    expected = [call() for call in calls]
    streams, results = [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for _ in range(100):
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(call())
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 100, rtol=0, atol=0)


@pytest.mark.huge
@pytest.mark.parametrize("seq_q", [1, 100])
def test_a_cache_past_two_to_the_31_elements(cuda, family, seq_q):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    # With K and V side by side, the first of these pages starts at element 2^31, and the second at
    # 2^32.
    pages = [2**16, 2**17, 3, 2**16 - 1, 2**17 + 5, 2**17 - 1, 100_000, 0]
    memory = torch.full((2**17 + 6, 2, 16, 8, 128), torch.nan, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1, 16 * len(pages), 8, 128, dtype=torch.bfloat16, device="cuda")
    gathered = Cache(cuda.download(k), cuda.download(v), np.int32([k.shape[1]]), None)
    paging = cuda.place_options(gathered.paging | {"page_table": np.int32([pages])})

    tileattn.append_kv(*memory.unbind(1), k, v, **paging)
    assert torch.equal(torch.cat([memory[page] for page in pages], dim=1), torch.cat([k, v]))
    q, _ = random_queries(gathered, seq_q)
    results = tileattn.attention_paged(
        cuda.place(q), *memory.unbind(1), causal=True, return_lse=True, config=family, **paging
    )
    judge_paged(q, gathered, *map(cuda.download, results), causal=True)
