"""A call runs in its caller's context, on the caller's stream, and for that context's SMs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from backends import guarded, newest_family, packed_inputs, random_inputs
from caches import check_paged, random_cache
from contexts import (
    NON_BLOCKING,
    StreamBackend,
    current_context,
    get,
    green_context,
    made_current,
    own_context,
    recorded_blocks,
)
from reference import judge

import tileattn

IN_CLUSTERS = "hopper (BF16, 64, 128, 128): pingpong+cluster_2+persistent+3_stages"


@contextmanager
def in_a_green_context():
    with green_context() as green, made_current(green.context):
        yield StreamBackend()


@contextmanager
def on_a_green_stream():
    with green_context() as green:
        yield StreamBackend(green.stream)


@contextmanager
def in_an_own_context():
    with own_context():
        yield StreamBackend()


@contextmanager
def with_reserved_sms():
    with own_context(), tileattn.reserve_sms(1):
        yield StreamBackend()


EACH_SETTING = pytest.mark.parametrize(
    "setting", [in_a_green_context, on_a_green_stream, in_an_own_context, with_reserved_sms]
)


def require_hopper():
    if newest_family() != "hopper":
        pytest.skip("only the Hopper family has persistent kernels and clusters")


@EACH_SETTING
def test_forward_backward_and_decode(gpu, family, setting):
    with setting() as backend:
        backend.of_family(family)
        backend.check(*random_inputs("bf16"), causal=True)
        # So few tiles of keys that the split of dK and dV, and its workspace, depend on the SMs.
        long_queries = random_inputs("bf16", batch=1, seq_q=600, heads=4, kv_heads=1)
        backend.check_backward(*long_queries)
        check_paged(backend, random_cache([700, 0, 81, 1], kv_heads=1), [1, 2, 0, 40])


@EACH_SETTING
def test_a_later_context_inherits_nothing_with_its_handle(gpu, setting):
    inputs, offsets = packed_inputs("bf16", [9, 130, 1, 40] * 5, heads=8)  # drawn by a counter
    for _ in range(2):
        with setting() as backend:
            backend.check(*inputs, causal=True, **offsets)


@EACH_SETTING
def test_clusters(gpu, setting):
    require_hopper()
    with setting() as backend:
        backend.check(*random_inputs("bf16", seq_q=300, heads=4, kv_heads=2), config=IN_CLUSTERS)


@pytest.mark.parametrize("config", ["hopper", IN_CLUSTERS], ids=["alone", "in clusters"])
def test_a_persistent_grid_is_as_large_as_the_green_context(gpu, config):
    require_hopper()
    inputs = random_inputs("bf16", batch=4, heads=8, kv_heads=2)
    with green_context() as green:
        backend = StreamBackend(green.stream)
        q, k, v, out = map(backend.place, [*inputs, guarded(inputs[0].shape, inputs[0].dtype)])
        blocks = recorded_blocks(
            green.stream, lambda: tileattn.attention(q, k, v, out=out, config=config), replay=True
        )
        assert blocks == green.sm_count
        judge(*inputs, backend.download(out))


@pytest.mark.parametrize("config", ["hopper", IN_CLUSTERS], ids=["alone", "in clusters"])
def test_a_persistent_grid_leaves_the_reserved_sms(gpu, config):
    require_hopper()
    inputs = random_inputs("bf16", batch=17, seq_q=128, heads=8, kv_heads=4)
    with own_context():
        backend = StreamBackend(stream := get("cuStreamCreate", NON_BLOCKING))
        q, k, v, out = map(backend.place, [*inputs, guarded(inputs[0].shape, inputs[0].dtype)])

        def blocks():
            return recorded_blocks(
                stream, lambda: tileattn.attention(q, k, v, out=out, config=config), replay=False
            )

        whole = blocks()
        with tileattn.reserve_sms(2):
            with tileattn.reserve_sms(0), ThreadPoolExecutor(1) as pool:
                assert pool.submit(blocks).result() == whole - 2
            with tileattn.reserve_sms(10**6):
                assert blocks() == 2
            assert blocks() == whole - 2
        assert blocks() == whole


def test_a_bad_count_of_sms_is_refused():
    with pytest.raises(ValueError, match="count is -1"), tileattn.reserve_sms(-1):
        pass
    with pytest.raises(TypeError, match="it must be an int"), tileattn.reserve_sms(1.5):
        pass


def test_a_thread_without_a_context_is_left_without_one(gpu):
    def check():
        gpu.check(*random_inputs("bf16"), causal=True)
        return current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check).result() is None


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["set_context", "Stream"])
def test_torchs_green_context_orders_a_call_with_its_other_work(cuda, family, way):
    torch = cuda.torch
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    fresh = torch.randn(3, 2, 1000, 8, 64, dtype=torch.bfloat16, device="cuda")
    expected = tileattn.attention(*fresh, causal=True, config=family)
    inputs = torch.empty_like(fresh)
    green = green_contexts.GreenContext.create(16, 0)

    @contextmanager
    def as_current():
        green.set_context()
        try:
            yield
        finally:
            green.pop_context()

    for _ in range(5):
        inputs.zero_()
        torch.cuda.synchronize()
        with as_current() if way == "set_context" else torch.cuda.stream(green.Stream()):
            torch.cuda._sleep(100_000_000)
            inputs.copy_(fresh)
            result = tileattn.attention(*inputs, causal=True, config=family).cpu()
        torch.testing.assert_close(result, expected.cpu(), atol=0.01, rtol=0.02)


@pytest.mark.gpu
def test_cupy_stays_in_its_callers_context():
    cupy = pytest.importorskip("cupy")
    inputs = random_inputs("fp16")
    result = np.empty_like(inputs[0])

    def attend():
        # CuPy's own transfers would make the primary context current.
        copy, either_way = cupy.cuda.runtime.memcpy, cupy.cuda.runtime.memcpyDefault
        arrays = [cupy.empty(values.shape, values.dtype) for values in inputs]
        for array, values in zip(arrays, inputs, strict=True):
            copy(array.data.ptr, values.ctypes.data, values.nbytes, either_way)
        out = tileattn.attention(*arrays)
        copy(result.ctypes.data, out.data.ptr, result.nbytes, either_way)

    # The usual pool holds memory of the primary context.
    with cupy.cuda.using_allocator(None), own_context():
        attend()
    judge(*inputs, result)
