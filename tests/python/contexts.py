"""CUDA contexts other than the primary one, made through the driver as a framework would."""

import ctypes
import dataclasses
import functools
import gc
import os
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint, c_ulonglong, c_void_p

import pytest
from backends import DeviceArrayBackend

from tileattn import _core

SM_RESOURCE = DEFAULT_STREAM = NON_BLOCKING = 1


class Resource(ctypes.Structure):
    """CUdevResource, with room to spare."""

    _fields_ = (("head", c_ulonglong * 12), ("sm_count", c_uint), ("tail", c_uint * 63))


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, likewise."""

    _fields_ = (("function", c_void_p), ("blocks", c_uint), ("tail", c_uint * 63))


@functools.cache
def driver():
    _core.synchronize(0)  # starts it
    return ctypes.CDLL(os.environ.get("TILEATTN_DRIVER") or "libcuda.so.1")


def call(name, *arguments):
    status = getattr(driver(), name)(*arguments)
    assert status == 0, f"{name} gave CUDA error {status}"


def get(name, *arguments):
    """The handle that a function writes to its first parameter."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def current_context():
    return get("cuCtxGetCurrent").value


@contextmanager
def made_current(context):
    before = get("cuCtxGetCurrent")
    call("cuCtxSetCurrent", context)
    try:
        yield
        assert current_context() == context.value, "a call changed the current context"
    finally:
        call("cuCtxSetCurrent", before)


@dataclasses.dataclass
class Green:
    context: c_void_p
    stream: c_void_p
    sm_count: int


@contextmanager
def green_context():
    """With about an eighth of the SMs. It is not made current."""
    if not hasattr(driver(), "cuGreenCtxStreamCreate"):
        pytest.skip("the driver has no green contexts")
    whole, part = Resource(), Resource()
    with made_current(get("cuDevicePrimaryCtxRetain", 0)):
        call("cuDeviceGetDevResource", 0, byref(whole), SM_RESOURCE)
        split = byref(part), byref(c_uint(1)), byref(whole), None, 0, whole.sm_count // 8
        call("cuDevSmResourceSplitByCount", *split)
        descriptor = get("cuDevResourceGenerateDesc", byref(part), 1)
        green = get("cuGreenCtxCreate", descriptor, 0, DEFAULT_STREAM)
        stream = get("cuGreenCtxStreamCreate", green, NON_BLOCKING, 0)
        try:
            yield Green(get("cuCtxFromGreenCtx", green), stream, part.sm_count)
        finally:
            call("cuStreamDestroy_v2", stream)
            call("cuGreenCtxDestroy", green)


@contextmanager
def own_context():
    """It is current, and takes its memory with it at the end."""
    before = get("cuCtxGetCurrent")
    context = get("cuCtxCreate_v2", 0, 0)
    try:
        yield
        assert current_context() == context.value, "a call changed the current context"
    finally:
        gc.collect()
        call("cuCtxDestroy_v2", context)
        call("cuCtxSetCurrent", before)


def recorded_blocks(stream, queue_kernel, *, replay):
    """Records one kernel in a graph, and returns its number of blocks."""
    graph, node, parameters = c_void_p(), c_void_p(), KernelNode()
    call("cuStreamBeginCapture_v2", stream, 0)
    try:
        queue_kernel()
    finally:
        call("cuStreamEndCapture", stream, byref(graph))
    call("cuGraphGetNodes", graph, byref(node), byref(c_size_t(1)))
    call("cuGraphKernelNodeGetParams_v2", node, byref(parameters))
    if replay:
        executable = get("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
        call("cuGraphLaunch", executable, stream)
        call("cuStreamSynchronize", stream)
        call("cuGraphExecDestroy", executable)
    call("cuGraphDestroy", graph)
    return parameters.blocks


class StreamBackend(DeviceArrayBackend):
    """Queues its calls on one stream, with which nothing else is ordered."""

    def __init__(self, stream=None):
        self.stream = stream or c_void_p()

    def upload(self, flat):
        array = super().upload(flat)
        _core.synchronize(0)
        return dataclasses.replace(array, stream=self.stream.value or 0)

    def download(self, array):
        if self.stream:
            call("cuStreamSynchronize", self.stream)
        return super().download(array)
