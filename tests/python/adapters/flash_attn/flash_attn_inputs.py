"""Small inputs for the tests of flash-attn's interfaces, and the comparison of their results."""

import itertools
import math

import pytest
from flash_attn_reference import exact

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

HEADS, KV_HEADS = 4, 2
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Inputs:
    """The GPU gets one dtype and head dim, because each costs a compilation."""

    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.device = device
        self.dtype, self.dim = (torch.float32, 16) if device == "cpu" else (torch.bfloat16, 64)

    def rows(self, *shape, dim=None, grad=False):
        return torch.randn(*shape, dim or self.dim).to(self.device, self.dtype).requires_grad_(grad)

    def qkv(self, queries, keys, grad=False):
        shapes = [(*queries, HEADS), (*keys, KV_HEADS), (*keys, KV_HEADS)]
        return [self.rows(*shape, grad=grad) for shape in shapes]

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])

    def tables(self, positions=64, pairs=4):
        angles = 2 * math.pi * torch.rand(positions, pairs)
        return angles.cos().to(self.device, self.dtype), angles.sin().to(self.device, self.dtype)


def assert_near(actual, expected, tolerance=None):
    """The default suits the dtypes of `Inputs`."""
    tolerance = tolerance or (4e-2 if actual.is_cuda else 1e-4)
    torch.testing.assert_close(exact(actual), exact(expected), rtol=tolerance, atol=tolerance)


def assert_same_gradients(out, inputs, expected, doubles):
    d_out = torch.randn_like(out)
    wanted = torch.autograd.grad(expected, doubles, exact(d_out))
    for gradients in zip(torch.autograd.grad(out, inputs, d_out), wanted, strict=True):
        assert_near(*gradients)


def doubles_of(tensors):
    return [exact(tensor).requires_grad_() for tensor in tensors]


class NoWaiting(TorchDispatchMode):
    """Fails on an operation of torch that would make the host wait for a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operation is torch.ops.aten.index.Tensor:  # only a mask makes its shape dynamic
            assert all(index is None or index.dtype != torch.bool for index in arguments[1])
        else:
            assert not waits & set(operation.tags), operation
        return operation(*arguments, **(keywords or {}))
