"""PyTorch tensors."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from tileattn import _core
from tileattn._arguments import refusal, wrong_type
from tileattn._arrays.base import SEED_LIMIT, Framework, within_fp32, without_repeats
from tileattn._arrays.dtypes import dtype_named


def _find_exchange() -> _core.Exchange | None:
    """DLPack's C interface to torch, which older versions lack."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if not _core.Exchange.understands(capsule):
        return None
    try:  # what torch's own compiler allocates with; both are private, and so may be gone
        direct = operator.attrgetter("_dynamo.guards._empty_strided_cuda", "_cuda_getDevice")
        new_on_gpu, current_gpu = direct(torch._C)
    except AttributeError:
        new_on_gpu = current_gpu = None
    return _core.Exchange(capsule, torch, new_on_gpu, current_gpu)


class Torch(Framework[Tensor]):
    name = "torch.Tensor"
    array_type = Tensor

    def __init__(self) -> None:
        self.exchange = _find_exchange()

    def view(self, name: str, array: Tensor) -> _core.View:
        gpu, address = _locate(name, array)
        dtype = dtype_named(name, self.dtype_name(array))
        return _core.View(name, address, dtype, tuple(array.shape), array.stride(), gpu)

    def check_readable(self, name: str, array: Tensor) -> None:
        _locate(name, array)

    def is_plain(self, array: Tensor) -> bool:
        return not array.is_neg()

    def check_writable(self, name: str, array: Tensor) -> None:
        if array.is_inference() and not torch.is_inference_mode_enabled():
            raise refusal(
                ValueError,
                name,
                " is an inference tensor, which is read-only outside torch.inference_mode()",
            )

    def note_write(self, array: Tensor) -> None:
        increment_version(array)

    def current_stream(self, array: Tensor) -> int:
        return int(torch.cuda.current_stream(array.device).cuda_stream) if array.is_cuda else 0

    def wants_determinism(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())

    def draw_seed(self, like: Tensor) -> Tensor:
        return torch.randint(SEED_LIMIT, (1,), dtype=torch.int64, device=like.device)

    def empty(self, like: Tensor, shape: tuple[int, ...], *, fp32: bool = False) -> Tensor:
        return like.new_empty(shape, dtype=torch.float32 if fp32 else result_dtype_of(like))

    def empty_booleans(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape, dtype=torch.bool)

    def converted(self, array: Tensor, dtype_name: str) -> Tensor:
        return array.new_empty(array.shape, dtype=getattr(torch, dtype_name)).copy_(array)

    def padded_copy(self, array: Tensor, width: int) -> Tensor:
        *rows, dim = array.shape
        if width == dim:
            return array.new_empty(array.shape).copy_(array)
        copy = array.new_zeros((*rows, width))
        copy[..., :dim] = array
        return copy

    def broadcast_copy(self, array: Tensor, *, fp32: bool) -> Tensor:
        distinct = without_repeats(array, array.stride())
        copy = self.empty(array, distinct.shape, fp32=fp32)
        return copy.copy_(within_fp32(distinct, torch) if fp32 else distinct).expand(array.shape)

    def copy_unpadded(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source[..., : destination.shape[-1]])


def is_fp8(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float8_e4m3fn


def is_wrapper(tensor: Tensor) -> bool:
    """Whether torch.vmap or a transform of torch.func has put it around another tensor."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def result_dtype_of(like: Tensor) -> torch.dtype:
    return torch.bfloat16 if is_fp8(like) else like.dtype


def _locate(name: str, tensor: Tensor) -> tuple[int | None, int]:
    """The GPU and the address of a tensor that may be read."""
    if has_tangent(tensor):
        raise refusal(
            ValueError,
            name,
            " carries a forward-mode tangent, but tileattn has only a backward pass; pass ",
            name,
            ".detach()",
        )
    gpu, address = _gpu_of(name, tensor), _address_of(name, tensor)
    _check_fits_storage(name, tensor, address)
    return gpu, address


def check_storage(**arguments: object) -> None:
    """For tensors that torch's own operations get before the kernels: those would crash."""
    if torch.compiler.is_dynamo_compiling():
        return
    if FRAMEWORK.exchange is not None and FRAMEWORK.exchange.fit_their_storage(arguments):
        return
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor) and (tensor.is_cpu or tensor.is_cuda):
            with contextlib.suppress(TypeError):  # it has no memory to check
                _check_fits_storage(name, tensor, _address_of(name, tensor))


def _check_fits_storage(name: str, tensor: Tensor, address: int) -> None:
    if 0 in (shape := tensor.shape):
        return
    strides, element = tensor.stride(), tensor.element_size()
    start = tensor.storage_offset() * element
    needed = start + (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * element
    held = 0 if address == start else tensor.untyped_storage().nbytes()
    if held < needed:
        raise refusal(
            ValueError,
            name,
            f" needs {needed} bytes of storage, but its storage has {held}; "
            "it was freed or resized, as FSDP does to parameters",
        )


def has_tangent(tensor: Tensor) -> bool:
    unpack_dual: Callable[[Tensor], forward_ad.UnpackedDualTensor] = forward_ad.unpack_dual
    return unpack_dual(tensor).tangent is not None


def _gpu_of(name: str, tensor: Tensor) -> int | None:
    if tensor.is_cpu:
        return None
    if tensor.is_cuda and torch.version.hip is None:
        return tensor.get_device()
    raise refusal(
        ValueError, name, f" is on {tensor.device}, but it must be on the CPU or an NVIDIA GPU"
    )


def _address_of(name: str, tensor: Tensor) -> int:
    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise refusal(
            TypeError, name, f" is a {layout} tensor, but it must be a dense, strided one"
        )
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise wrong_type(name, tensor, "a plain torch.Tensor")
    try:
        return tensor.data_ptr()
    except RuntimeError as error:
        raise refusal(
            TypeError,
            name,
            " has no memory of its own, as under torch.vmap or torch.func.grad, "
            "but this call needs a plain torch.Tensor",
        ) from error


FRAMEWORK = Torch()
