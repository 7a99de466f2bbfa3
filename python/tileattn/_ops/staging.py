"""Views of any arrays: those that the kernels cannot address go through a fresh copy."""

from __future__ import annotations

from typing import Any, Generic

from tileattn import _core
from tileattn._arguments import kind_of, refusal
from tileattn._arrays.base import Array, Framework
from tileattn._arrays.dtypes import CAPTURED, FP8, LOGITS, is_capturable, result_dtype
from tileattn._functions.tape import Trace
from tileattn._functions.values import FLOAT32, kind_for
from tileattn._ops.call import FUNCTIONS, PAGED, Call, name_in

_GPU_DIM_MULTIPLE = 8
_GPU_FP8_DIM_MULTIPLE = 16
_NUMBER_KINDS = ("offset", "scale")  # of the options that are an array or a number
# For each kind of call, the options that may be arrays, and their kinds.
_OPERANDS = {
    kind: [(row.name, row.kind) for row in _core.OPTIONS if row.elements and row.calls & kind]
    for kind in _core.CALL_KINDS
}


class Stage(Generic[Array]):
    """Describes arrays of the kind of `model`, and keeps its copies of them alive."""

    needs_forward_strides = False
    gpu_dim_multiple = _GPU_DIM_MULTIPLE
    logits_dtype = "float32"  # which the kernels read besides float32

    def __init__(self, framework: Framework[Array], model_name: str, model: Array) -> None:
        self.framework, self._model_name, self._model = framework, model_name, model
        self.arrays: dict[str, Array] = {}
        self._captured: list[Array] = []

    def view(self, name: str, array: Array) -> _core.View:
        self._check_type(name, array)
        return self.framework.view(name, array)

    def cache_view(self, name: str, cache: Array) -> _core.View:
        view = self.view(name, cache)
        if not self.framework.is_plain(cache):
            raise refusal(
                ValueError,
                name,
                " is byte-swapped, unaligned or lazily negated, "
                "but a cache is never copied and must be usable in place",
            )
        return view

    def add_rows(self, name: str, array: Array, view: _core.View) -> _core.View:
        """For an input with a head dim: its `view`, or that of a padded copy."""
        is_reversed = self.needs_forward_strides and view.runs_backwards
        if is_reversed or not self.is_usable(array, view):
            array = self.framework.padded_copy(array, self._width(array, view))
            view = self.framework.view(name, array)
        self.arrays[name] = array
        return view

    def add_operand(self, name: str, array: Array) -> _core.View:
        """For any other input: its view, or that of a copy that the kernels can read."""
        framework = self.framework
        self._check_type(name, array)
        dtype = framework.dtype_name(array)
        readable = ("float32", self.logits_dtype)
        to_fp32 = name in LOGITS and "float" in dtype and dtype not in readable
        if to_fp32:
            framework.check_readable(name, array)
        else:
            view = framework.view(name, array)
            if view.aligned and framework.is_plain(array):
                self.arrays[name] = array
                return view
        self.arrays[name] = framework.broadcast_copy(array, fp32=to_fp32)
        return framework.view(name, self.arrays[name])

    def add_trace(self, option: str, trace: Trace) -> Trace:
        """With views for its arrays."""
        return trace._replace(
            arrays=[self._add_captured(CAPTURED[option], x) for x in trace.arrays]
        )

    def add_floats(self, name: str, *shape: int) -> _core.View:
        """The view of a new float32 array."""
        self.arrays[name] = self.framework.empty(self._model, shape, fp32=True)
        return self.framework.view(name, self.arrays[name])

    def is_usable(self, array: Array, view: _core.View) -> bool:
        # An empty array is addressable at any width, but its width must still match the others'.
        is_padded = self._width(array, view) == array.shape[-1]
        return view.addressable and self.framework.is_plain(array) and is_padded

    def unpadded(self, result: Array, dim: int) -> Array:
        """A result with its true head dim."""
        if result.shape[-1] == dim:
            return result
        copy = self.framework.empty(self._model, (*result.shape[:-1], dim))
        self.framework.copy_unpadded(copy, result)
        return copy

    def _add_captured(self, name: str, array: Array) -> _core.View:
        framework = self.framework
        self._check_type(name, array)
        framework.check_readable(name, array)
        dtype = framework.dtype_name(array)
        if is_capturable(dtype) and framework.is_plain(array):
            view = framework.view(name, array)
            # The binding reads a 0-d array on the CPU as a number, but has no 16-bit floats.
            if view.aligned and (array.shape or "16" not in dtype):
                return view
        if kind_for(dtype) == FLOAT32:
            self._captured.append(framework.broadcast_copy(array, fp32=True))
        else:
            self._captured.append(framework.converted(array, kind_for(dtype)))
        return framework.view(name, self._captured[-1])

    def _width(self, array: Array, view: _core.View) -> int:
        """The head dim that the kernel sees."""
        dim = array.shape[-1]
        return dim + -dim % self.gpu_dim_multiple if view.on_gpu else dim

    def _check_type(self, name: str, array: Array) -> None:
        if not isinstance(array, self.framework.array_type):
            text = f" is {kind_of(array)}, but it must be a {self.framework.name} like "
            raise refusal(TypeError, name, text, self._model_name)


class StagedCall(Stage[Array]):
    """A valid call's inputs as the kernels can read them."""

    def __init__(self, framework: Framework[Array], call: Call, saves: bool = False) -> None:
        super().__init__(framework, "q", call.q)
        is_paged = call.kind == PAGED
        views: dict[str, Any] = {"q": self.view("q", call.q)}
        if is_paged:
            views["k"] = self.cache_view("k_cache", call.k)
            views["v"] = self.cache_view("v_cache", call.v)
            self.arrays["v"] = call.v  # it decides the width of the output
        else:
            views["k"], views["v"] = self.view("k", call.k), self.view("v", call.v)
        if call.out is not None:
            views["out"] = self.view("out", call.out)
            framework.check_writable("out", call.out)
        if framework.dtype_name(call.k) == FP8:
            self.gpu_dim_multiple = _GPU_FP8_DIM_MULTIPLE
        self.logits_dtype = result_dtype(
            framework.dtype_name(call.q if call.out is None else call.out)
        )
        for field, kind in _OPERANDS[call.kind]:
            value = getattr(call, field)
            if value is None and kind != "required_tensor":
                continue
            if kind not in _NUMBER_KINDS or isinstance(value, framework.array_type):
                views[field] = self.add_operand(name_in(call, field), value)
        for field in FUNCTIONS:
            if (trace := getattr(call, field)) is not None:
                views[field] = self.add_trace(field, trace)
        self.call = call._replace(**views)
        self.requirements = _core.requirements_of(self.call, saves)
        self.needs_forward_strides = self.requirements.needs_forward_strides

        for name in "q" if is_paged else "qkv":
            view = self.add_rows(name, getattr(call, name), views[name])
            if view is not views[name]:
                # The default scale was fixed before padding changed the head dim.
                self.call = self.call._replace(**{name: view}, scale=self.requirements.scale)
