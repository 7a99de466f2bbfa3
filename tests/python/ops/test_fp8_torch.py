"""FP8 and slots under PyTorch's autograd, autocast, tracers and CUDA graphs."""

import io

import numpy as np
import pytest
from backends import TorchBackend, call_of
from caches import random_queries
from test_fp8 import dense_case, fp8_cache

import tileattn

torch = pytest.importorskip("torch")

from tileattn._ops.torch import operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def placed_case(place, q_dtype, form="heads"):
    inputs, scales = dense_case(q_dtype, form)
    return [*map(place.place, inputs)], place.place_options(scales)


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "k_scale"])
def test_a_gradient_is_refused_by_name(place, name):
    (q, k, v), scales = placed_case(place, "bf16")
    arguments = {"q": q, "k": k, "v": v, "sinks": q.new_zeros(4), **scales}
    expected = tileattn.attention(**arguments)
    arguments[name] = arguments[name].detach().requires_grad_()
    message = f"{name} requires grad, but attention on float8_e4m3fn is for inference only"
    with pytest.raises(ValueError, match=message):
        tileattn.attention(**arguments)
    with torch.no_grad():
        assert torch.equal(tileattn.attention(**arguments), expected)


def test_the_operator_refuses_a_backward(place):
    (q, k, v), scales = placed_case(place, "bf16")
    arguments = operators.arguments_of(call_of(q.requires_grad_(), k, v, **scales))
    out, _ = torch.ops.tileattn.attention(*arguments)
    with pytest.raises(TypeError, match="k has dtype e4m3, which is for inference only"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "uint8"])
def test_other_8_bit_formats_are_refused_by_name(place, dtype):
    (q, k, v), scales = placed_case(place, "bf16")
    with pytest.raises(TypeError, match=f"k has dtype {dtype}, but"):
        tileattn.attention(q, *(x.view(getattr(torch, dtype)) for x in (k, v)), **scales)


@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_with_kvcache"])
def test_flash_attn_has_no_scales_and_so_refuses_fp8(name):
    inputs, _ = placed_case(TorchBackend("cpu"), "bf16")
    with pytest.raises(TypeError, match=r"float8_e4m3fn, but tileattn\.flash_attn takes no FP8"):
        getattr(tileattn.flash_attn, name)(*inputs)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("q_dtype", ["fp32", "e4m3"])
def test_autocast_leaves_e4m3_alone(place, q_dtype, is_compiled):
    (q, k, v), scales = placed_case(place, q_dtype)
    expected = tileattn.attention(q.half() if q_dtype == "fp32" else q, k, v, **scales)
    attention = compiled(tileattn.attention) if is_compiled else tileattn.attention
    with torch.autocast(place.device, torch.float16):
        torch.testing.assert_close(attention(q, k, v, **scales), expected, rtol=0, atol=0)


@pytest.mark.parametrize("out_dtype", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["number", "sequences"])
def test_compiled_calls_with_e4m3_queries(place, form, out_dtype):
    inputs, scales = placed_case(place, "e4m3", form)

    def attend(q, k, v):
        out = None if out_dtype is None else q.new_empty(q.shape, dtype=out_dtype)
        out, lse = tileattn.attention(q, k, v, out=out, return_lse=True, **scales)
        return out * 2, lse

    torch.testing.assert_close(compiled(attend)(*inputs), attend(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("out_dtype", [None, torch.float16], ids=str)
def test_the_fake_operator_gives_the_real_dtype(place, out_dtype):
    (q, k, v), scales = placed_case(place, "e4m3")
    out = None if out_dtype is None else q.new_empty(q.shape, dtype=out_dtype)
    arguments = operators.arguments_of(call_of(q, k, v, out=out, **scales))
    # The other checks compare the inputs, with operations that torch lacks for FP8.
    report = torch.library.opcheck(
        torch.ops.tileattn.attention, arguments, test_utils="test_faketensor"
    )
    assert set(report.values()) == {"SUCCESS"}


class Step(torch.nn.Module):
    def forward(self, q, k, v, k_cache, v_cache, slots, seqlens_k, page_table, k_scale):
        scales = {"k_scale": k_scale, "v_scale": 0.25}
        tileattn.append_kv(k_cache, v_cache, k, v, slots=slots, **scales)
        paging = {"seqlens_k": seqlens_k, "page_table": page_table}
        return tileattn.attention_paged(q, k_cache, v_cache, **paging, **scales)


def step_arguments(place):
    cache = fp8_cache()
    q, _ = random_queries(cache, 1)
    last = [cache.slot(request, length - 1) for request, length in enumerate(cache.seqlens_k)]
    slots = np.int64([page * cache.page_size + row for page, row in last])
    tokens = q[:, 0, :2], q[:, 0, 2:4]
    arrays = q, *tokens, cache.k, cache.v, slots, *cache.paging.values(), np.float32([0.5, 0.1])
    return [place.place(array.copy()) for array in arrays]


def saved_and_loaded(step, arguments):
    file = io.BytesIO()
    torch.export.save(torch.export.export(step, tuple(arguments)), file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    "record", [lambda step, _: compiled(step), saved_and_loaded], ids=["compiled", "exported"]
)
def test_a_recorded_serving_step(place, record):
    eager, traced, untouched = (step_arguments(place) for _ in range(3))
    assert torch.equal(record(Step(), step_arguments(place))(*traced), Step()(*eager))
    for actual, expected, before in zip(traced[3:5], eager[3:5], untouched[3:5], strict=True):
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
        assert not torch.equal(actual.view(torch.uint8), before.view(torch.uint8))


def test_the_append_operator_takes_the_arguments_of_older_programs():
    k_cache, v_cache = torch.zeros(2, 1, 4, 1, 8)
    k, lengths = torch.ones(1, 1, 1, 8), torch.tensor([3])
    torch.ops.tileattn.append_kv(
        k_cache, v_cache, k, k, None, None, False, lengths, None, None, False
    )
    assert k_cache[0, :, 0, 0].tolist() == [0, 0, 1, 0]


def test_a_numpy_scale_under_compile():
    inputs, _ = placed_case(TorchBackend("cpu"), "bf16")
    attend = compiled(lambda scale: tileattn.attention(*inputs, k_scale=scale))
    for scale in np.float32(0.5), np.float64(0.25):
        assert torch.equal(attend(scale), tileattn.attention(*inputs, k_scale=float(scale)))


def test_a_scale_of_another_framework_is_refused():
    inputs, _ = placed_case(TorchBackend("cpu"), "bf16")
    with pytest.raises(TypeError, match="k_scale is array"):
        tileattn.attention(*inputs, k_scale=np.ones(2, np.float32))


@pytest.mark.gpu
def test_a_0_d_scale_on_the_cpu_is_a_number(cuda):
    inputs, _ = placed_case(cuda, "bf16")
    expected = tileattn.attention(*inputs, k_scale=0.5)
    assert torch.equal(tileattn.attention(*inputs, k_scale=torch.tensor(0.5)), expected)
    with pytest.raises(ValueError, match="k_scale is on cpu, but k is on cuda"):
        tileattn.attention(*inputs, k_scale=torch.ones(2))


@pytest.mark.gpu
def test_a_graph_reads_new_scales_and_slots(cuda):
    captured = step_arguments(cuda)
    Step()(*step_arguments(cuda))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = Step()(*captured)
    eager = step_arguments(cuda)
    for *_, slots, _lengths, _table, k_scale in (captured, eager):
        slots[1] = -1
        k_scale.mul_(3)
    graph.replay()
    assert torch.equal(out, Step()(*eager))
