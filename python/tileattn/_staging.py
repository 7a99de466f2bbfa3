"""Views of any arrays: those that the kernels cannot address go through a fresh copy."""

from __future__ import annotations

from typing import Any, Generic

from tileattn import _core
from tileattn._arguments import type_name
from tileattn._call import Call
from tileattn._frameworks.base import LOGITS, Array, Framework

_GPU_DIM_MULTIPLE = 8


class Stage(Generic[Array]):
    """Describes arrays of the kind of `model`, and keeps its copies of them alive."""

    needs_forward_strides = False

    def __init__(self, framework: Framework[Array], model_name: str, model: Array) -> None:
        self._framework, self._model_name, self._model = framework, model_name, model
        self.arrays: dict[str, Array] = {}

    def view(self, name: str, array: Array) -> _core.View:
        self._check_type(name, array)
        return self._framework.view(name, array)

    def add_rows(self, name: str, array: Array, view: _core.View) -> _core.View:
        """For an input with a head dim: its `view`, or that of a padded copy."""
        is_reversed = self.needs_forward_strides and view.runs_backwards
        if is_reversed or not self.is_usable(array, view):
            array = self._framework.padded_copy(array, _width(array, view))
            view = self._framework.view(name, array)
        self.arrays[name] = array
        return view

    def add_operand(self, name: str, array: Array) -> _core.View:
        """For any other input: its view, or that of a copy that the kernels can read."""
        framework = self._framework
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

    def is_usable(self, array: Array, view: _core.View) -> bool:
        # An empty array is addressable at any width, but its width must still match the others'.
        is_padded = _width(array, view) == array.shape[-1]
        return view.addressable and self._framework.is_plain(array) and is_padded

    def unpadded(self, result: Array, dim: int) -> Array:
        """A result with its true head dim."""
        if result.shape[-1] == dim:
            return result
        copy = self._framework.empty(self._model, (*result.shape[:-1], dim))
        self._framework.copy_unpadded(copy, result)
        return copy

    def _check_type(self, name: str, array: Array) -> None:
        if not isinstance(array, self._framework.array_type):
            raise TypeError(
                f"{name} is a {type_name(array)}, "
                f"but it must be a {self._framework.name} like {self._model_name}"
            )


class StagedCall(Stage[Array]):
    """A valid call's inputs as the kernels can read them."""

    def __init__(self, framework: Framework[Array], call: Call) -> None:
        super().__init__(framework, "q", call.q)
        views: dict[str, Any] = {name: self.view(name, getattr(call, name)) for name in "qkv"}
        if call.out is not None:
            views["out"] = self.view("out", call.out)
            framework.check_writable("out", call.out)
        for name in operand_names(framework, call):
            views[name] = self.add_operand(name, getattr(call, name))
        self.plan = _core.plan(call._replace(**views))
        self.needs_forward_strides = self.plan.needs_forward_strides

        for name in "qkv":
            views[name] = self.add_rows(name, getattr(call, name), views[name])
        # The default scale was fixed before padding changed the head dim.
        self.call = call._replace(**views, scale=self.plan.scale)


def operand_names(framework: Framework[Array], call: Call) -> list[str]:
    """The arguments beside q, k, v and out that are arrays, or ought to be."""
    optional = (*LOGITS, "mask", "key_range", "seed")
    names = [name for name in optional if getattr(call, name) is not None]
    if isinstance(call.q_offset, framework.array_type):
        names.append("q_offset")
    if call.packed:
        names += ["cu_seqlens_q", "cu_seqlens_k"]
    return names


def _width(array: Array, view: _core.View) -> int:
    """The head dim that the kernel sees."""
    dim = array.shape[-1]
    return dim + -dim % _GPU_DIM_MULTIPLE if view.on_gpu else dim
