"""The JAX primitive that runs a kernel, and its reverse-mode derivative."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tileattn import _core
from tileattn._arguments import refusal
from tileattn._arrays.dtypes import FP8
from tileattn.jax import _batching, _lowering, _releases
from tileattn.jax._kernel import Kernel, result_types, saved_names

Arrays = dict[str, Any]

_OPTIONAL_GRADIENTS = [option.name for option in _core.OPTIONS if option.has_gradient]

_primitive = Primitive("tileattn")
_primitive.multiple_results = True


def _run(kernel: Kernel, operands: Arrays) -> Arrays:
    operands = _releases.varying_alike(operands)
    results = _primitive.bind(*(operands[name] for name in kernel.operands), kernel=kernel)
    return dict(zip(kernel.results, results, strict=True))


def _result_avals(*avals: Any, kernel: Kernel) -> list[Any]:
    operands = dict(zip(kernel.operands, avals, strict=True))
    for name, aval in operands.items():
        if axes := _releases.explicit_axes(aval):
            text = f" is sharded over the mesh axes {axes}; call this function in jax.shard_map"
            raise refusal(ValueError, name, text)
    types = result_types(kernel, operands).values()
    return [_releases.new_type(operands["q"], shape, dtype) for shape, dtype in types]


_compiled = jax.jit(
    lambda *arrays, kernel: _primitive.bind(*arrays, kernel=kernel), static_argnames="kernel"
)


def _run_eagerly(*arrays: Any, kernel: Kernel) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, kernel=kernel)


def _refuse_derivative(*_: Any, kernel: Kernel) -> NoReturn:
    raise NotImplementedError("tileattn.jax has first derivatives only, and in reverse mode only")


def _forward(kernel: Kernel, primals: Arrays) -> tuple[Arrays, tuple[Arrays, dict[str, None]]]:
    operands = {name: primal.value for name, primal in primals.items()}
    _check_differentiable(primals)
    saved = saved_names(operands["q"].dtype)
    results = _run(kernel._replace(results=(*kernel.results, *saved)), operands)
    kept = {name: results[name] for name in ("out", "lse", *saved)}
    # The keys of a dict stay static on their way to the backward.
    wanted = {
        name: None for name in _OPTIONAL_GRADIENTS if name in primals and primals[name].perturbed
    }
    return {name: results[name] for name in kernel.results}, ({**operands, **kept}, wanted)


def _check_differentiable(primals: Arrays) -> None:
    if primals["k"].value.dtype.name == FP8:
        raise refusal(TypeError, "k", f" has dtype {FP8}, which is for inference only")
    if "key_indices" in primals:
        raise refusal(ValueError, "key_indices", " is given, but it is for inference only")
    if "alibi_slopes" in primals and primals["alibi_slopes"].perturbed:
        text = " gets no gradient; pass it through jax.lax.stop_gradient, or learn a bias"
        raise refusal(ValueError, "alibi_slopes", text)


def _backward(
    kernel: Kernel, kept: tuple[Arrays, dict[str, None]], cotangents: Arrays
) -> tuple[Arrays]:
    arrays, wanted = kept
    d_out, d_lse = cotangents["out"], cotangents["lse"]
    if isinstance(d_out, SymbolicZero):
        d_out = jnp.zeros_like(arrays["out"])
    operands = {**arrays, "d_out": d_out}
    if not isinstance(d_lse, SymbolicZero):
        operands["d_lse"] = d_lse
    names = tuple(f"d_{name}" for name in ("q", "k", "v", *wanted))
    gradients = _run(Kernel(tuple(operands), names, kernel.options), operands)
    return ({name: gradients.get(f"d_{name}") for name in kernel.operands},)


_differentiable = jax.custom_vjp(_run, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def attend(kernel: Kernel, operands: Arrays) -> Arrays:
    """Runs a forward kernel, whose results include the output and the LSE."""
    results: Arrays = _differentiable(kernel, _releases.varying_alike(operands))
    return results


_primitive.def_abstract_eval(_result_avals)
_primitive.def_impl(_run_eagerly)
ad.primitive_jvps[_primitive] = _refuse_derivative
batching.primitive_batchers[_primitive] = functools.partial(_batching.mapped, _run)
mlir.register_lowering(_primitive, mlir.lower_fun(_lowering.on_cpu, True), platform="cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(_lowering.on_gpu, True), platform="cuda")
_lowering.register_targets()
