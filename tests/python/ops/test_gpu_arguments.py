"""What the Python layer allocates, copies and converts for a GPU call."""

import numpy as np
import pytest
from backends import TorchBackend, random_inputs

import tileattn
from tileattn import _core
from tileattn._arrays import device_arrays
from tileattn._arrays.device_array import DeviceArray
from tileattn._ops.call import Call


@pytest.fixture
def launches(monkeypatch):
    """Takes the launch's place, and records each call's views and workspace."""
    seen = []

    def record(call, _saved, out, lse, max_scores, workspace, stream):
        seen.append((Call._make(call), workspace))

    monkeypatch.setattr(_core, "attention", record)
    return seen


def empty(*shape, dtype=np.float16):
    return DeviceArray.empty(shape, dtype)


@pytest.mark.parametrize(("name", "shape"), [("q_offset", (16,)), ("key_range", (16, 2))])
def test_many_ragged_tiles_need_no_workspace(gpu, launches, name, shape):
    q = empty(16, 129, 16, 8)
    tileattn.attention(q, q, q, **{name: empty(*shape, dtype=np.int32)})
    [(_, workspace)] = launches
    assert workspace is None


@pytest.mark.parametrize(("sequences", "wanted"), [(512, False), (513, True)])
def test_only_many_packed_sequences_get_a_workspace(gpu, launches, sequences, wanted):
    q = empty(256, 16, 8)
    boundaries = empty(sequences + 1, dtype=np.int64)
    tileattn.attention_varlen(q, q, q, boundaries, boundaries)
    [(_, workspace)] = launches
    assert (workspace is not None) == wanted


@pytest.mark.parametrize(
    ("config", "copied"),
    [
        ("hopper", True),
        (tileattn.Config(family="hopper", dtype="fp16", d_head=64), True),
        ("ampere", False),
        (None, False),
    ],
)
def test_only_hopper_needs_a_copy_of_negative_strides(gpu, launches, config, copied):
    q, k, v = random_inputs("fp16")
    tileattn.attention(*map(gpu.place, (q, k[:, ::-1], v)), config=config)
    [(call, _)] = launches
    assert call.k.runs_backwards != copied


def test_a_converted_device_array_keeps_its_broadcast_axes(gpu):
    values = np.broadcast_to(np.arange(6.0).reshape(2, 1, 3), (2, 5, 3))
    copy = device_arrays.FRAMEWORK.broadcast_copy(gpu.place(values), fp32=True)
    assert copy.strides == (12, 0, 4)
    np.testing.assert_array_equal(copy.to_numpy(), values.astype(np.float32), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_cpu_scalar_tensor_is_an_offset(dtype):
    backend = TorchBackend("cuda")
    inputs = [backend.place(array) for array in random_inputs("bf16")]
    offset = backend.torch.tensor(3, dtype=getattr(backend.torch, dtype))
    expected = tileattn.attention(*inputs, causal=True, q_offset=3)
    assert tileattn.attention(*inputs, causal=True, q_offset=offset).equal(expected)
    with pytest.raises(ValueError, match="q_offset is on cpu, but q is on cuda"):
        tileattn.attention(*inputs, q_offset=offset.expand(2))
