"""How the optional arguments may be spelled, and how wrong ones are refused."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from backends import random_inputs
from test_interface import byte_swapped, unaligned

import tileattn

BATCH, SEQ_Q, SEQ_K, HEADS = 2, 5, 7, 4
Q, K, V = random_inputs("fp16", batch=BATCH, seq_q=SEQ_Q, seq_k=SEQ_K, heads=HEADS, dim=16)
SCORES = (BATCH, HEADS, SEQ_Q, SEQ_K)
DENSE = {"q": Q, "k": K, "v": V}
PACKED = {name: array.reshape(-1, *array.shape[2:]) for name, array in DENSE.items()} | {
    "cu_seqlens_q": np.array([0, SEQ_Q, 2 * SEQ_Q], np.int32),
    "cu_seqlens_k": np.array([0, SEQ_K, 2 * SEQ_K], np.int32),
}


def logits(*shape):
    """Numbers that every float dtype holds exactly."""
    return np.asarray(np.random.default_rng(1).integers(1, 16, shape) / 8, np.float32)


def flags(*shape):
    return np.asarray(logits(*shape) > 0.5)


OPERANDS = {
    "alibi_slopes": logits(BATCH, HEADS),
    "sinks": logits(HEADS),
    "bias": logits(HEADS, 1, SEQ_K),
    "mask": flags(SEQ_Q, SEQ_K),
    "q_offset": np.array([1, 3]),
    "key_range": np.array([[1, 6], [0, 4]], np.int32),
}


def attend(place=np.asarray, inputs=DENSE, **options):
    """Places each NumPy array, and picks the function by the inputs."""
    arguments = {
        name: place(value) if isinstance(value, np.ndarray) else value
        for name, value in (inputs | options).items()
    }
    function = tileattn.attention if inputs is DENSE else tileattn.attention_varlen
    return function(**arguments)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch", "torch-views"])
def place(request, monkeypatch):
    """Each way to the binding, as a function that converts a NumPy array."""
    if request.param == "numpy":
        return np.asarray
    torch = request.getfixturevalue("torch")
    if request.param == "torch-views":
        monkeypatch.setattr("tileattn._arrays.torch_tensors.FRAMEWORK.exchange", None)
    return torch.from_numpy


def assert_refused(place, inputs, change, error, message):
    out = np.zeros_like(inputs["q"])
    with pytest.raises(error, match=message):
        attend(place, inputs, out=out, **change)
    assert not out.any()


@pytest.mark.parametrize("inputs", [DENSE, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window": 4}, TypeError, r"window is 4, but it must be a pair \(left, right\)"),
        ({"window": (1, 2, 3)}, TypeError, r"window is \(1, 2, 3\)"),
        ({"window": "ab"}, TypeError, "window is 'ab'"),
        ({"window": (1.0, 0)}, TypeError, "window's left side is 1.0, .* an integer or None"),
        ({"window": (0, True)}, TypeError, "window's right side is True"),
        ({"window": (-1, -1)}, ValueError, "window's left side is -1, .* pass None"),
        ({"window": (3, -1), "causal": True}, ValueError, "right side is -1, .* pass None"),
        ({"window": (2**63, 0)}, ValueError, "left side .* must fit in 64 bits"),
        ({"softcap": 0}, ValueError, "softcap is 0, .* pass None"),
        ({"softcap": float("inf")}, ValueError, "softcap is inf, .* pass None"),
        ({"softcap": False}, TypeError, "softcap is False"),
        ({"softcap": logits()}, TypeError, "softcap is .* a real number or None"),
        ({"alibi_slopes": [1.0] * HEADS}, TypeError, "alibi_slopes is a list"),
        ({"alibi_slopes": logits(3, HEADS)}, ValueError, r"alibi_slopes has shape \(3, 4\)"),
        ({"alibi_slopes": np.ones(HEADS, np.int32)}, TypeError, "alibi_slopes has dtype int32"),
        ({"sinks": 1.0}, TypeError, "sinks is a float"),
        ({"sinks": np.ones(3)}, ValueError, r"sinks has shape \(3,\), .* \(heads,\) = \(4,\)"),
        ({"sinks": np.ones(HEADS, np.complex64)}, TypeError, "sinks has dtype complex64"),
        ({"q_offset": 1.0}, TypeError, "q_offset is 1.0, .* an integer, an array like q or None"),
        ({"q_offset": [1, 2]}, TypeError, r"q_offset is \[1, 2\]"),
        ({"q_offset": 2**30 + 1}, ValueError, "q_offset is 1073741825"),
        ({"q_offset": logits(BATCH)}, TypeError, "q_offset has dtype .* int32 or int64"),
        ({"q_offset": np.ones(3, np.int64)}, ValueError, r"q_offset has shape \(3,\)"),
    ],
)
def test_bad_options_are_named(place, inputs, change, error, message):
    assert_refused(place, inputs, change, error, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bias": logits(SEQ_K, SEQ_Q)}, ValueError, r"bias has shape \(7, 5\), .* broadcast to"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"bias": logits(1, *SCORES)}, ValueError, "bias must have at most 4 axes"),
        ({"bias": flags(SEQ_K)}, TypeError, "bias has dtype bool"),
        ({"mask": logits(SEQ_K)}, TypeError, "mask has dtype .* pass an additive mask as bias"),
        ({"mask": np.ones(SEQ_K, np.int64)}, TypeError, "mask has dtype .* pass mask != 0"),
        ({"mask": np.ones(SEQ_K, np.uint8)}, TypeError, "mask has dtype uint8"),
        ({"mask": flags(BATCH, SEQ_K)}, ValueError, r"mask has shape \(2, 7\)"),
        ({"key_range": (0, 3)}, TypeError, "key_range is a tuple"),
        ({"key_range": np.ones(2, np.int32)}, ValueError, r"key_range has shape \(2,\)"),
        ({"key_range": np.ones((2, 2), np.int16)}, TypeError, "key_range has dtype int16"),
    ],
)
def test_bad_dense_operands_are_named(place, change, error, message):
    assert_refused(place, DENSE, change, error, message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q}, ValueError, r"q must have the 3 axes \(total_q, heads, dim\)"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q is a NoneType"),
        ({"cu_seqlens_k": [0, 7, 14]}, TypeError, "cu_seqlens_k is a list"),
        ({"cu_seqlens_k": logits(3)}, TypeError, "cu_seqlens_k has dtype .* int32 or int64"),
        ({"cu_seqlens_k": np.array([0, 14])}, ValueError, r"cu_seqlens_k has shape \(2,\)"),
        ({"cu_seqlens_q": np.zeros(0, np.int32)}, ValueError, "batch \\+ 1 entries"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
        ({"max_seqlen_k": np.array(7)}, TypeError, "max_seqlen_k is .* an integer or None"),
        ({"causal": 1}, TypeError, "causal is 1"),
    ],
)
def test_bad_packing_is_named(place, change, error, message):
    assert_refused(place, PACKED, change, error, message)


def test_out_must_not_overlap_an_operand(place):
    out = np.zeros_like(Q)
    with pytest.raises(ValueError, match="out overlaps sinks"):
        attend(place, out=out, sinks=out[1, 2, 3, :HEADS])


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ({"window": [2, None]}, {"window": (2, None)}),
        ({"window": (np.int32(2), np.uint8(1))}, {"window": (2, 1)}),
        ({"window": (2**63 - 1, 0)}, {"causal": True}),
        ({"window": (2, 3), "causal": True}, {"window": (2, 0)}),
        ({"softcap": 2}, {"softcap": 2.0}),
        ({"softcap": np.float16(2)}, {"softcap": 2.0}),
        ({"q_offset": np.int64(1), "causal": True}, {"q_offset": 1, "causal": True}),
        ({"q_offset": np.array(1), "causal": True}, {"q_offset": 1, "causal": True}),
        ({"q_offset": np.ones(BATCH, np.int32), "causal": True}, {"q_offset": 1, "causal": True}),
        ({"key_range": np.array([[0, 5]] * BATCH, np.longlong)}, {"mask": np.arange(SEQ_K) < 5}),
    ],
)
def test_spellings(place, spelled, plain):
    expected = attend(**plain)
    assert not np.array_equal(expected, attend())
    assert_same(attend(place, **spelled), expected)


@pytest.mark.parametrize("name", ["alibi_slopes", "sinks", "bias"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_logits_in_any_float_dtype(place, name, dtype):
    operand = OPERANDS[name]
    assert_same(attend(place, **{name: operand.astype(dtype)}), attend(**{name: operand}))


def test_logits_in_the_other_16_bit_dtype(torch):
    bias = OPERANDS["bias"]
    expected = attend(bias=bias)
    assert_same(attend(bias=bias.astype(ml_dtypes.bfloat16)), expected)
    assert_same(attend(torch.from_numpy, bias=torch.from_numpy(bias).bfloat16()), expected)


@pytest.mark.filterwarnings("error")
def test_a_bias_below_float32_hides_its_key():
    keep = np.arange(SEQ_K) % 2 == 0
    assert_same(attend(bias=np.where(keep, 0, np.finfo(np.float64).min)), attend(mask=keep))


@pytest.mark.parametrize("shape", [(), (SEQ_K,), (SEQ_Q, 1), (HEADS, 1, SEQ_K), (BATCH, 1, 1, 1)])
@pytest.mark.parametrize(("name", "make"), [("bias", logits), ("mask", flags)])
def test_broadcasting(place, shape, name, make):
    operand = make(*shape)
    expanded = np.broadcast_to(operand, SCORES).copy()
    actual = attend(place, return_lse=True, **{name: operand})
    for pair in zip(actual, attend(return_lse=True, **{name: expanded}), strict=True):
        assert_same(*pair)


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("odd", [byte_swapped, unaligned, np.asfortranarray, reversed_in_memory])
def test_operands_in_odd_memory(name, odd):
    operand = OPERANDS[name]
    assert_same(attend(causal=True, **{name: odd(operand)}), attend(causal=True, **{name: operand}))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_broadcast_bias_is_never_expanded(dtype):
    q, k, v = random_inputs("fp32", batch=1, seq_q=1024, seq_k=1024, heads=1, dim=1)
    bias = np.broadcast_to(logits(1024).astype(dtype), (1024, 1024))
    tracemalloc.start()
    tileattn.attention(q, k, v, bias=bias)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < bias.size // 4


def test_packed_results_have_no_batch_axis(place):
    options = {"return_lse": True, "batch_invariant": True}
    out, lse = attend(place, PACKED, **options, max_seqlen_q=np.int64(1), max_seqlen_k=10**9)
    dense_out, dense_lse = attend(**options)
    assert_same(out, dense_out.reshape(PACKED["q"].shape))
    assert_same(lse, np.concatenate(dense_lse, axis=-1))


def test_packed_inputs_and_out_are_staged(place):
    spaced = {name: np.repeat(PACKED[name], 2, axis=-1)[..., ::2] for name in "qkv"}
    out = np.zeros_like(PACKED["q"], order="F")
    attend(place, PACKED, out=out, **spaced)
    assert_same(out, attend(inputs=PACKED))


@pytest.mark.parametrize("name", ["alibi_slopes", "sinks", "bias"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_parameters_as_operands_without_grad_mode(torch, name, dtype):
    operand = {name: torch.nn.Parameter(torch.from_numpy(OPERANDS[name].astype(dtype)))}
    with torch.no_grad():
        assert_same(attend(torch.from_numpy, **operand), attend(**{name: OPERANDS[name]}))


def test_what_conversion_would_hide_is_refused(torch):
    with pytest.raises(TypeError, match="bias is a masked array"):
        tileattn.attention(Q, K, V, bias=np.ma.ones(SEQ_K))
    with pytest.raises(TypeError, match="bias is a sparse_coo tensor"):
        attend(torch.from_numpy, bias=torch.ones(SEQ_K).double().to_sparse())


def test_torch_operands_that_dlpack_describes_wrongly_or_misaligned(torch):
    sinks = torch.from_numpy(OPERANDS["sinks"])
    shifted = torch.frombuffer(
        bytearray(b"-" + sinks.numpy().tobytes()), dtype=torch.float32, offset=1
    )
    for odd in (torch._neg_view(-sinks), shifted):
        assert_same(attend(torch.from_numpy, sinks=odd), attend(sinks=OPERANDS["sinks"]))


def test_torch_calls_with_features_run_no_python_per_tensor(torch, monkeypatch):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no DLPack exchange table")
    options = {"window": [np.int64(3), 1], "softcap": 5}
    expected = attend(**OPERANDS, **options), attend(inputs=PACKED, **options)
    learned = {"sinks": torch.nn.Parameter(torch.from_numpy(OPERANDS["sinks"]))}
    monkeypatch.delattr("tileattn._ops.call.Signature.bind")
    with torch.no_grad():
        assert_same(attend(torch.from_numpy, **OPERANDS | learned, **options), expected[0])
    assert_same(attend(torch.from_numpy, PACKED, **options), expected[1])
