"""Calls a mask or score function on traced values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tileattn import _loaded
from tileattn._arguments import wrong_type
from tileattn._functions.operations import cast
from tileattn._functions.tape import Tape, Trace, is_compiling, requires_grad
from tileattn._functions.values import BOOL, FLOAT32, INT32, Captured, Scalar, scalar_of

# The values that they get, and return, are not of any framework's type.
MaskMod = Callable[[Any, Any, Any, Any], Any]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]


def captured(array: Any) -> Captured:
    """Lets a mask or score function index a NumPy or CuPy array with its arguments.

    The array is not copied. A torch tensor needs no wrapper, but may have one.
    """
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise wrong_type("array", array, "a numpy.ndarray, a cupy.ndarray or a torch.Tensor")
    return Captured(array)


def trace_mask(name: str, mask_mod: MaskMod, like: Any) -> Trace:
    tape = Tape(name, like)
    if not callable(mask_mod):
        raise wrong_type(name, mask_mod, "a function of (b, h, p, j) or None")
    trace = tape.finish(_result_of(mask_mod, tape).place)
    return trace._replace(arrays=[x.detach() if requires_grad(x) else x for x in trace.arrays])


def trace_score(score_mod: ScoreMod, like: Any) -> Trace:
    tape = Tape("score_mod", like)
    if not callable(score_mod):
        raise wrong_type("score_mod", score_mod, "a function of (score, b, h, p, j) or None")
    tape.has_gradients = hasattr(like, "requires_grad") and _loaded.torch.is_grad_enabled()
    score = Scalar(tape, tape.add("score"), FLOAT32, tape.has_gradients)
    result = _result_of(score_mod, tape, score)
    # Booleans are left for the core to refuse, since they were surely meant as a mask.
    trace = tape.finish(result.place if result.kind == BOOL else cast(result, FLOAT32).place)
    # On a GPU a CPU's 0-d tensor is read as a number, which would have no gradient.
    arrays = [x.to(like.device) if _is_learned_number(x, like) else x for x in trace.arrays]
    return trace._replace(arrays=arrays)


def _result_of(function: Callable[..., Any], tape: Tape, *score: Scalar) -> Scalar:
    indices = [Scalar(tape, tape.add(word), INT32) for word in ("batch", "head", "position", "key")]
    if not is_compiling():
        return scalar_of(tape, function(*score, *indices))
    from tileattn._functions.dynamo import call_with_tensors, compile_only_inline

    compile_only_inline(_result_of)
    return scalar_of(tape, call_with_tensors(function, [*score, *indices]))


def _is_learned_number(array: Any, like: Any) -> bool:
    return requires_grad(array) and array.dim() == 0 and getattr(like, "is_cuda", False)
