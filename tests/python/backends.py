"""Places to run a case. Cases are NumPy views; a back end rebuilds them, layout and all."""

import copy
import ctypes
import dataclasses
import os

import numpy as np
import pytest
from mods import Mod
from reference import E4M3, INPUT_DTYPES, judge, judge_gradients, result_dtype

import tileattn
from tileattn import _core
from tileattn._arrays import find_framework
from tileattn._arrays.device_array import DeviceArray
from tileattn._ops import kernels
from tileattn._ops.call import DENSE, PACKED, Call, Gradients, Results
from tileattn._ops.functions import with_traces

GUARD_ELEMENTS = 256


def call_of(q, k, v, **options):
    """From the keywords of attention or attention_varlen, and the `seed` that dropout needs."""
    return with_traces(
        Call(q, k, v, kind=PACKED if "cu_seqlens_q" in options else DENSE, **options)
    )


def seeded_attention(q, k, v, **options):
    """attention or, given `cu_seqlens_*`, attention_varlen, with dropout's `seed` given."""
    framework, call = find_framework("q", q), call_of(q, k, v, **options)
    if framework.name != "torch.Tensor":
        return kernels.attention(framework, call)
    from tileattn._ops.torch import eager

    return eager.attention(call)


def forward_and_save(q, k, v, **options):
    return kernels.forward(find_framework("q", q), call_of(q, k, v, **options), saves=True)


def attention_backward(q, k, v, out, lse, d_out, *, saved=None, d_lse=None, **options):
    """The gradients of the call of `seeded_attention` that had these options."""
    call, results = call_of(q, k, v, **options), Results(out, lse, saved, d_out, d_lse)
    return Gradients(*kernels.backward(find_framework("q", q), call, results, True, True))


def random_inputs(
    dtype,
    *,
    batch=2,
    seq_q=70,
    seq_k=90,
    heads=2,
    kv_heads=None,
    dim=64,
    dim_v=None,
    seed=0,
    kv_dtype=None,
):
    random = np.random.default_rng(seed)
    keys = (batch, seq_k, kv_heads or heads)
    shapes = [(batch, seq_q, heads, dim), (*keys, dim), (*keys, dim_v or dim)]
    dtypes = [INPUT_DTYPES[name] for name in (dtype, kv_dtype or dtype, kv_dtype or dtype)]
    pairs = zip(shapes, dtypes, strict=True)
    return [random.standard_normal(shape, np.float32).astype(each) for shape, each in pairs]


def packed_inputs(dtype, lengths_q, lengths_k=None, **shape):
    """(q, k, v), and their offsets as options."""
    offsets_q, offsets_k = (
        np.cumsum([0, *lengths], dtype=np.int32)
        for lengths in (lengths_q, lengths_q if lengths_k is None else lengths_k)
    )
    inputs = random_inputs(dtype, batch=1, seq_q=offsets_q[-1], seq_k=offsets_k[-1], **shape)
    return [array[0] for array in inputs], {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k}


def made_alike(array, noise=0.25, seed=0):
    """Tokens that are one vector of their head, plus `noise` times what they were."""
    shared = np.random.default_rng([seed, 2]).standard_normal(array.shape[-2:], np.float32)
    return (shared + noise * array.astype(np.float32)).astype(array.dtype)


def random_upstream(q, v, seed=0):
    """(d_out, d_lse) for these inputs, dense or packed."""
    random = np.random.default_rng([seed, 1])
    *batch, seq_q, heads, _ = q.shape
    d_out = random.standard_normal((*q.shape[:-1], v.shape[-1]), np.float32).astype(q.dtype)
    return d_out, random.standard_normal((*batch, heads, seq_q), np.float32)


def newest_family():
    """Of the present GPU. A call that names it is refused where it would fall back."""
    return "hopper" if _core.Gpu.present(0).architecture == "sm_90a" else "ampere"


def kernels_of(work):
    return " ".join(name for plan in _core.logged_plans(work) for name in plan.kernels)


def last_bank_conflicts():
    """What the emulator counted in this thread's last launch."""
    counter = ctypes.CDLL(os.environ["TILEATTN_DRIVER"]).emulator_bank_conflicts
    counter.restype = ctypes.c_long
    return counter()


def guarded(shape, dtype, shift=0):
    """A contiguous array of NaN amid more NaN, `shift` elements off an aligned address."""
    size = int(np.prod(shape))
    memory = np.full(size + 2 * GUARD_ELEMENTS, np.nan, dtype)
    return memory[GUARD_ELEMENTS + shift :][:size].reshape(shape)


def memory_of(view):
    """The flat allocation behind a view, and the view's offset in it, in bytes."""
    owner = view if view.base is None else view.base
    return owner.ravel("K"), view.ctypes.data - owner.ctypes.data


class Backend:
    """Subclasses say how to upload a flat array, view it, and download an array."""

    dtypes = ("fp16", "bf16")
    has_negative_strides = True
    on_gpu = True
    family = None  # the library's choice

    def of_family(self, family):
        self.family = family
        return self

    def seed_generator(self, seed):
        np.random.seed(seed)

    def place(self, view):
        return self.place_with_memory(view)[1]

    def place_with_memory(self, view):
        if not self.has_negative_strides and min(view.strides, default=0) < 0:
            pytest.skip("the framework has no negative strides")
        flat, offset = memory_of(view)
        memory = self.upload(flat)
        return memory, self.view(memory, view.shape, view.strides, offset)

    def place_together(self, *arrays):
        """The allocations behind the arrays, and the views of them. Shared memory stays shared."""
        uploads, views = {}, []
        for array in arrays:
            flat, offset = memory_of(array)
            if flat.ctypes.data not in uploads:
                uploads[flat.ctypes.data] = self.place_with_memory(array)[0]
            views.append(self.view(uploads[flat.ctypes.data], array.shape, array.strides, offset))
        return [*uploads.values()], views

    def place_options(self, options):
        def placed(value):
            if isinstance(value, Mod):
                return value.placed(self)
            return self.place(value) if isinstance(value, np.ndarray) else value

        return {name: placed(value) for name, value in options.items()}

    def run(self, q, k, v, *, out=None, config=None, **options):
        """(out, lse) of attention, dense or packed, into NaN. Checks the memory around `out`."""
        if out is None:
            out = guarded((*q.shape[:-1], v.shape[-1]), result_dtype(q))
        memory, placed_out = self.place_with_memory(out)
        function = tileattn.attention_varlen if q.ndim == 3 else tileattn.attention
        if "seed" in options:
            function = seeded_attention
        # Held until the results are back, because a GPU reads them after the call has returned.
        inputs, placed = self.place_together(q, k, v)[1], self.place_options(options)
        returned, lse = function(
            *inputs,
            return_lse=True,
            out=placed_out,
            config=config or self.family,
            **placed,
        )
        assert returned is placed_out
        return self.download_guarded(placed_out, memory), self.download(lse)

    def download_guarded(self, out, memory):
        """Checks that the rest of `memory` is still NaN."""
        result = self.download(out)
        written = np.count_nonzero(~np.isnan(self.download(memory)))
        assert written == np.count_nonzero(~np.isnan(result)), "wrote outside out"
        return result

    def check(self, q, k, v, *, out=None, extreme=False, gaussian=True, config=None, **options):
        """Runs attention and judges the result."""
        result, lse = self.run(q, k, v, out=out, config=config, **options)
        rule = {"extreme": extreme, "gaussian": gaussian, "fp8_mma": self.may_use_fp8_mma(q)}
        judge(q, k, v, result, lse, **rule, **options)
        return result

    def run_backward(
        self, q, k, v, d_out, *, d_lse=None, results=None, wants_d_captured=(), **options
    ):
        """The gradients by name. They and the workspace start as NaN between guard zones.

        `results` stand in for the (out, lse) of the forward, which then saves nothing.
        """
        inputs = [*map(self.place, (q, k, v))]
        placed = {"config": self.family} | self.place_options(options)
        if results is None:
            out, lse, saved = forward_and_save(*inputs, **placed)
        else:
            out, lse, saved = *map(self.place, results), None
        upstream = self.place(d_out), None if d_lse is None else self.place(d_lse)
        allocations = []

        def guarded_empty(_like, shape, *, fp32=False):
            memory, array = self.place_with_memory(guarded(shape, np.float32 if fp32 else q.dtype))
            allocations.append(memory)
            return array

        framework = copy.copy(find_framework("q", inputs[0]))
        framework.empty = guarded_empty
        call = call_of(*inputs, **placed)
        gradients = kernels.staged_backward(
            framework, call, Results(out, lse, saved, *upstream), True, True, wants_d_captured
        )
        for memory in map(self.download, allocations):
            guards = memory[:GUARD_ELEMENTS], memory[-GUARD_ELEMENTS:]
            assert np.isnan(guards).all(), "wrote outside a gradient or the workspace"
        named = gradients._asdict()
        named |= {f"d_captured[{n}]": x for n, x in enumerate(named.pop("d_captured") or ())}
        return {name: self.download(x) for name, x in named.items() if x is not None}

    def check_backward(self, q, k, v, d_out=None, *, d_lse=None, **options):
        """Runs both directions, by default with a random d_out, and judges the gradients."""
        if d_out is None:
            d_out, _ = random_upstream(q, v)
        rule = {
            name: options.pop(name) for name in options.keys() & {"extreme", "gaussian", "lucky"}
        }
        gradients = self.run_backward(q, k, v, d_out, d_lse=d_lse, **options)
        judge_gradients(q, k, v, d_out, gradients, d_lse=d_lse, **rule, **options)
        return gradients

    def may_use_fp8_mma(self, q):
        """Only the Hopper family does. Every other kernel widens its inputs."""
        is_fp8_on_gpu = q.dtype == E4M3 and self.on_gpu
        return is_fp8_on_gpu and self.family != "ampere" and newest_family() == "hopper"


class NumPyBackend(Backend):
    dtypes = ("fp16", "bf16", "fp32")
    on_gpu = False

    def upload(self, flat):
        return flat.copy()

    def view(self, memory, shape, strides, offset):
        return np.ndarray(shape, memory.dtype, memory.view(np.uint8), offset, strides)

    def download(self, array):
        return array


class TorchBackend(Backend):
    has_negative_strides = False

    def __init__(self, device):
        self.torch = pytest.importorskip("torch")
        self.device, self.on_gpu = device, device == "cuda"
        if device == "cuda" and not self.torch.cuda.is_available():
            pytest.skip("this build of torch cannot use the GPU")

    def seed_generator(self, seed):
        self.torch.manual_seed(seed)

    def upload(self, flat):
        bits = self.torch.from_numpy(flat.view(f"i{flat.itemsize}").copy())
        return bits.to(self.device).view(getattr(self.torch, flat.dtype.name))

    def view(self, memory, shape, strides, offset):
        size = memory.element_size()
        return memory.as_strided(shape, [stride // size for stride in strides], offset // size)

    def download(self, tensor):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        return tensor.detach().cpu().float().numpy().astype(dtype)


class CuPyBackend(Backend):
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def seed_generator(self, seed):
        self.cupy.random.seed(seed)

    def upload(self, flat):
        return self.cupy.asarray(flat.view(f"u{flat.itemsize}")).view(flat.dtype)

    def view(self, memory, shape, strides, offset):
        return self.cupy.ndarray(shape, memory.dtype, memory.data + offset, strides)

    def download(self, array):
        return array.view(f"u{array.itemsize}").get().view(array.dtype)


class DeviceArrayBackend(Backend):
    """Needs only a driver."""

    def upload(self, flat):
        return DeviceArray.from_numpy(flat)

    def view(self, memory, shape, strides, offset):
        return dataclasses.replace(memory, shape=shape, strides=strides, offset=offset)

    def download(self, array):
        return array.to_numpy()
