"""Views of any arrays: those that the kernels cannot address go through a fresh copy."""

from __future__ import annotations

from typing import Any, Generic

from tileattn import _core
from tileattn._arrays.base import Array, Framework
from tileattn._arrays.dtypes import LOGITS
from tileattn._ops.arguments import wrong_type
from tileattn._ops.call import Call

_GPU_DIM_MULTIPLE = 8
_OPTIONAL_OPERANDS = (*LOGITS, "mask", "key_range", "seed")


class Stage(Generic[Array]):
    """Describes arrays of the kind of `model`, and keeps its copies of them alive."""

    needs_forward_strides = False

    def __init__(self, framework: Framework[Array], model_name: str, model: Array) -> None:
        self.framework, self._model_name, self._model = framework, model_name, model
        self.arrays: dict[str, Array] = {}

    def view(self, name: str, array: Array) -> _core.View:
        self._check_type(name, array)
        return self.framework.view(name, array)

    def add_rows(self, name: str, array: Array, view: _core.View) -> _core.View:
        """For an input with a head dim: its `view`, or that of a padded copy."""
        is_reversed = self.needs_forward_strides and view.runs_backwards
        if is_reversed or not self.is_usable(array, view):
            array = self.framework.padded_copy(array, _width(array, view))
            view = self.framework.view(name, array)
        self.arrays[name] = array
        return view

    def add_operand(self, name: str, array: Array) -> _core.View:
        """For any other input: its view, or that of a copy that the kernels can read."""
        framework = self.framework
        self._check_type(name, array)
        dtype = framework.dtype_name(array)
        readable = ("float32", framework.dtype_name(self._model))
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

    def add_optional_arguments(self, call: Call) -> dict[str, Any]:
        """The views of `out` and of the arguments beside q, k and v that ought to be arrays."""
        views = {}
        if call.out is not None:
            views["out"] = self.view("out", call.out)
            self.framework.check_writable("out", call.out)
        names = [name for name in _OPTIONAL_OPERANDS if getattr(call, name) is not None]
        if isinstance(call.q_offset, self.framework.array_type):
            names.append("q_offset")
        if call.packed:
            names += ["cu_seqlens_q", "cu_seqlens_k"]
        for name in names:
            views[name] = self.add_operand(name, getattr(call, name))
        return views

    def add_workspace(self, floats: int) -> _core.View:
        self.arrays["workspace"] = self.framework.empty(self._model, (floats,), fp32=True)
        return self.framework.view("workspace", self.arrays["workspace"])

    def is_usable(self, array: Array, view: _core.View) -> bool:
        # An empty array is addressable at any width, but its width must still match the others'.
        is_padded = _width(array, view) == array.shape[-1]
        return view.addressable and self.framework.is_plain(array) and is_padded

    def unpadded(self, result: Array, dim: int) -> Array:
        """A result with its true head dim."""
        if result.shape[-1] == dim:
            return result
        copy = self.framework.empty(self._model, (*result.shape[:-1], dim))
        self.framework.copy_unpadded(copy, result)
        return copy

    def _check_type(self, name: str, array: Array) -> None:
        if not isinstance(array, self.framework.array_type):
            raise wrong_type(name, array, f"a {self.framework.name} like {self._model_name}")


class StagedCall(Stage[Array]):
    """A valid call's inputs as the kernels can read them."""

    def __init__(self, framework: Framework[Array], call: Call) -> None:
        super().__init__(framework, "q", call.q)
        views: dict[str, Any] = {name: self.view(name, getattr(call, name)) for name in "qkv"}
        views |= self.add_optional_arguments(call)
        self.call = call._replace(**views)
        self.plan = _core.plan(self.call)
        self.needs_forward_strides = self.plan.needs_forward_strides

        for name in "qkv":
            view = self.add_rows(name, getattr(call, name), views[name])
            if view is not views[name]:
                views[name] = view
                # The default scale was fixed before padding changed the head dim.
                self.call = self.call._replace(**views, scale=self.plan.scale)


def _width(array: Array, view: _core.View) -> int:
    """The head dim that the kernel sees."""
    dim = array.shape[-1]
    return dim + -dim % _GPU_DIM_MULTIPLE if view.on_gpu else dim
