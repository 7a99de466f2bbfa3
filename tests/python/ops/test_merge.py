"""Merging partial results, against float64 on the same rounded parts."""

import ml_dtypes
import numpy as np
import pytest
from backends import TorchBackend, guarded, random_inputs
from reference import DTYPES, judge

import tileattn

EACH_DTYPE = pytest.mark.parametrize("element", DTYPES)


def lse_shape(shape):
    *batch, seq, heads, _ = shape
    return (*batch, heads, seq)


def random_parts(element, count=3, shape=(2, 13, 3, 64)):
    random = np.random.default_rng(0)
    outs = [random.standard_normal(shape).astype(DTYPES[element]) for _ in range(count)]
    lses = [3 * random.standard_normal(lse_shape(shape), np.float32) for _ in range(count)]
    return outs, lses


def judge_merge(outs, lses, out, lse):
    """Allows one rounding to the dtype, and what sums in fp32 lose before it."""
    dtype = outs[0].dtype
    values, logs = (np.stack(parts).astype(np.float64) for parts in (outs, lses))
    with np.errstate(all="ignore"):
        peak = logs.max(axis=0)
        weights = np.exp(logs - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(axis=0)
        expected_lse = peak + np.log(total)
        shares = (weights / total).swapaxes(-1, -2)[..., None]
        terms = np.where((logs == -np.inf).swapaxes(-1, -2)[..., None], 0, shares * values)
    expected = terms.sum(axis=0)

    assert (out.dtype, out.shape) == (dtype, expected.shape)
    out = out.astype(np.float64)
    np.testing.assert_array_equal(np.isnan(out), np.isnan(expected), "NaN in the wrong places")
    info = ml_dtypes.finfo(dtype)
    rounding = float(info.eps) / 2 * np.maximum(np.abs(expected), float(info.smallest_normal))
    assert not (np.abs(out - expected) > rounding + 2e-6 * np.abs(terms).sum(axis=0)).any()
    assert (lse.dtype, lse.shape) == (np.float32, expected_lse.shape)
    np.testing.assert_allclose(lse, expected_lse, rtol=2e-7, atol=1e-6, err_msg="LSE")


def check(place, outs, lses):
    placed = [
        place.place(parts) if isinstance(parts, np.ndarray) else list(map(place.place, parts))
        for parts in (outs, lses)
    ]
    out, lse = map(place.download, tileattn.merge(*placed))
    judge_merge(list(outs), list(lses), out, lse)
    return out, lse


@EACH_DTYPE
@pytest.mark.parametrize("shape", [(2, 13, 3, 64), (29, 3, 64)], ids=["dense", "packed"])
def test_each_kind_of_array(framework, element, shape):
    check(framework, *random_parts(element, shape=shape))


@pytest.mark.parametrize("shape", [(2, 5, 3, 16), (7, 3, 16)], ids=["dense", "packed"])
def test_stacked_parts(framework, shape):
    outs, lses = random_parts("fp16", shape=shape)
    check(framework, np.stack(outs), np.stack(lses))
    check(framework, tuple(outs), np.stack(lses, axis=-1).transpose(-1, *range(len(shape) - 1)))


@pytest.mark.parametrize("element", ["fp16", "bf16"])
def test_equals_attention_over_all_the_keys(framework, element):
    q, k, v = random_inputs(element)
    results = [
        tileattn.attention(*map(framework.place, (q, k[:, keys], v[:, keys])), return_lse=True)
        for keys in (slice(0, 7), slice(7, 7), slice(7, None))
    ]
    judge(q, k, v, *map(framework.download, tileattn.merge(*zip(*results, strict=True))))


@EACH_DTYPE
@pytest.mark.parametrize("dim", [1, 4, 40, 59, 192, 300, 2056])
def test_head_dims(framework, element, dim):
    check(framework, *random_parts(element, shape=(2, 7, 3, dim)))


@EACH_DTYPE
@pytest.mark.parametrize("dim", [16, 3])
@pytest.mark.parametrize("count", [2, 4, 5, 32, 33, 70])
def test_numbers_of_parts(framework, element, dim, count):
    check(framework, *random_parts(element, count, (2, 9, 3, dim)))


@EACH_DTYPE
def test_one_part_comes_back_unchanged(framework, element):
    outs, lses = random_parts(element, 1)
    out, lse = check(framework, outs, lses)
    assert np.array_equal(out, outs[0])
    assert np.array_equal(lse, lses[0])


def spread(array, axis):
    wide = np.repeat(array, 2, axis)
    every_other = np.moveaxis(np.moveaxis(wide, axis, 0)[1::2], 0, axis)
    np.moveaxis(wide, axis, 0)[::2] = np.nan
    return every_other


def shifted(array):
    copy = guarded(array.shape, array.dtype, shift=1)
    copy[...] = array
    return copy


LAYOUTS = {
    "transposed": lambda array: np.ascontiguousarray(array.swapaxes(1, 2)).swapaxes(1, 2),
    "column-major": np.asfortranarray,
    "strided-rows": lambda array: spread(array, 1),
    "strided-columns": lambda array: spread(array, -1),
    "reversed": lambda array: array[::-1, ::-1, ::-1],
    "reversed-columns": lambda array: array[..., ::-1],
    "broadcast": lambda array: np.broadcast_to(array[:1, :1], array.shape),
    "off-by-one": shifted,
}


@EACH_DTYPE
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_part_has_its_own_layout(framework, element, layout):
    outs, lses = random_parts(element)
    outs[1], lses[2] = LAYOUTS[layout](outs[1]), LAYOUTS[layout](lses[2])
    out, _ = check(framework, outs, lses)
    contiguous = ([np.array(part, order="C") for part in parts] for parts in (outs, lses))
    assert np.array_equal(out, check(framework, *contiguous)[0])


@EACH_DTYPE
@pytest.mark.parametrize("count", [2, 9, 70])
def test_empty_parts_add_nothing_even_if_they_hold_nan(framework, element, count):
    outs, lses = random_parts(element, count, (2, 13, 3, 8))
    random = np.random.default_rng(1)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        is_empty = random.random(lse.shape) < 0.5
        is_empty[..., :3] = [True, index != 0, index != count - 1]
        lse[is_empty] = -np.inf
        out[is_empty.swapaxes(1, 2)] = [np.nan, np.inf] * 4
    out, lse = check(framework, outs, lses)
    assert not out[:, 0].any()
    assert (lse[..., 0] == -np.inf).all()
    assert np.array_equal(out[:, 1], outs[0][:, 1])
    assert np.array_equal(out[:, 2], outs[-1][:, 2])


@pytest.mark.parametrize("count", [3, 35])
@pytest.mark.parametrize("centre", [1e4, -1e4, 1e30, 3.4e38, -3.4e38])
def test_huge_lses(framework, centre, count):
    outs, lses = random_parts("fp32", count, (2, 5, 3, 8))
    lses = [lse + np.float32(centre) for lse in lses]
    lses[1][0] *= -1
    check(framework, outs, lses)


@EACH_DTYPE
def test_huge_values_do_not_overflow(framework, element):
    outs, lses = random_parts(element, 6)
    huge = 0.99 * float(ml_dtypes.finfo(DTYPES[element]).max)
    check(framework, [np.full_like(out, huge) for out in outs], lses)


def test_a_real_nan_stays_in_its_row(framework):
    outs, lses = random_parts("bf16", 6)
    outs[0][0, 1, 2, 3] = lses[1][1, 0, 4] = lses[5][1, 2, 7] = np.nan
    out, lse = check(framework, outs, lses)
    assert (np.isnan(out).sum(), np.isnan(lse).sum()) == (1 + 2 * 64, 2)


@pytest.mark.parametrize("count", [2, 33])
@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (2, 5, 0, 8), (0, 2, 8)], ids=str)
def test_no_rows(framework, shape, count):
    check(framework, *random_parts("fp16", count, shape))


@pytest.mark.parametrize("shape", [(66000, 1, 1, 8), (1, 1, 66000, 8)], ids=str)
def test_many_samples_or_heads(framework, shape):
    check(framework, *random_parts("fp16", 2, shape))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda o, s: ([], []), ValueError, "outs is empty"),
        (lambda o, s: (o, s[:2]), ValueError, "outs has 3 parts, but lses has 2"),
        (lambda o, s: (s, o), TypeError, r"lses\[0\] has dtype float16, but it must be float32"),
        (lambda o, s: ([o[0], o[1][:1]], s[:2]), ValueError, r"outs\[1\] has shape \(1, 13,"),
        (lambda o, s: (o[:1], [s[0].swapaxes(1, 2)]), ValueError, r"must be \(2, 3, 13\)"),
        (lambda o, s: ([o[0][0, 0]], s[:1]), ValueError, r"outs\[0\] must have the axes"),
        (lambda o, s: ([o[0][..., :0]], s[:1]), ValueError, "head dim must be at least 1"),
        (lambda o, s: ([o[0].view("i2")], s[:1]), TypeError, r"outs\[0\] has dtype int16"),
        (lambda o, s: ([o[0], o[1].astype("f4")], s[:2]), TypeError, r"outs\[1\] has dtype fp32"),
    ],
)
def test_bad_parts_are_named(spoil, error, message):
    outs, lses = spoil(*random_parts("fp16"))
    with pytest.raises(error, match=message):
        tileattn.merge(outs, lses)


@pytest.mark.parametrize(
    ("outs", "error", "message"),
    [
        (None, TypeError, "outs is a NoneType, but it must be a sequence of arrays"),
        ([1.0], TypeError, r"outs\[0\] is a float, but it must be a torch.Tensor"),
        ([np.ones((1, 1, 1), "f4"), 1.0], TypeError, r"outs\[1\] is a float.* like outs\[0\]"),
        (np.ones((), "f4"), ValueError, "outs has no axes"),
        (np.ma.ones((1, 1, 1, 1), "f4"), TypeError, "outs is a masked array"),
    ],
)
def test_what_is_no_list_of_arrays_is_refused(outs, error, message):
    with pytest.raises(error, match=message):
        tileattn.merge(outs, [np.ones((1, 1), "f4")])


def test_numpy_arrays_of_the_other_byte_order():
    outs, lses = random_parts("fp32")
    swapped = [[part.astype(part.dtype.newbyteorder()) for part in each] for each in (outs, lses)]
    judge_merge(outs, lses, *tileattn.merge(*swapped))


def test_what_torch_keeps_beside_the_memory():
    torch = pytest.importorskip("torch")
    outs, lses = (torch.from_numpy(np.stack(parts)) for parts in random_parts("fp32"))
    expected, _ = tileattn.merge(outs, lses)
    assert torch.equal(tileattn.merge(torch._neg_view(outs), lses)[0], -expected)
    outs.requires_grad_()
    with torch.no_grad():
        assert torch.equal(tileattn.merge(outs, lses)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 33])
def test_a_graph_replays_on_new_data(count):
    cuda = TorchBackend("cuda")
    torch = cuda.torch
    outs, lses = (cuda.place(np.stack(parts)) for parts in random_parts("bf16", count))
    tileattn.merge(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        merged = tileattn.merge(outs, lses)
    outs.normal_()
    lses.normal_()
    graph.replay()
    judge_merge(*map(cuda.download, (outs, lses, *merged)))


@pytest.mark.gpu
@pytest.mark.huge
def test_past_two_to_the_31_elements():
    cuda = TorchBackend("cuda")
    torch = cuda.torch
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    tokens = 2**19 + 100
    memory = torch.randn(tokens + 1, 32, 128, dtype=torch.bfloat16, device="cuda")
    outs, lses = [memory[:-1], memory[1:]], torch.randn(2, 32, tokens, device="cuda")
    out, lse = tileattn.merge(outs, lses)
    for rows in (slice(0, 50), slice(2**18 - 25, 2**18 + 25), slice(-150, None)):
        parts = torch.stack([part[rows] for part in outs])
        judge_merge(*map(cuda.download, (parts, lses[..., rows], out[rows], lse[:, rows])))
