"""Compiling and loading kernels ahead of time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tileattn import _core
from tileattn._arguments import as_bool, as_int, listed
from tileattn._core import Config
from tileattn._ops.configs import as_config


@dataclass(frozen=True)
class Precompiled:
    folder: Path
    kernels: int
    compiled: int


def precompile(
    architectures: str | Iterable[str],
    folder: str | os.PathLike[str] | None = None,
    *,
    dtype: object = None,
    head_dims: int | Iterable[int] | None = None,
    causal: bool | None = None,
    configs: Config | str | Iterable[Config | str] | None = None,
    features: str | Iterable[str] | None = None,
    backward: bool = False,
) -> Precompiled:
    """Compiles every kernel that a plain call can get, so that a process can run without NVRTC.

    It needs no GPU and uses every core. All kernels of one architecture take minutes, which the
    filters cut down. A run that is interrupted keeps what it finished.

    Args:
        architectures: One or several, such as ``"sm_80"``, ``"9.0"`` or ``"H100"``.
        folder: The cache to fill. The default is the one that calls read.
        dtype: Only for inputs of this dtype.
        head_dims: Only for these head dims; the larger one where V's differs.
        causal: Only with a causal mask, or only without.
        configs: These in place of the configs that the library would choose, and of the kernels
            of ``merge``.
        features: Combinations to compile as well, each such as ``"varlen+window+sinks"``. The
            words are window, softcap, alibi, sinks, bias, fp32_bias, mask, key_mask, key_range
            (also for a ``q_offset`` tensor), varlen, dropout, paged, key_starts, batch_invariant,
            key_indices, fp8_kv (e4m3 keys and values) and max_scores. An entry serves the calls
            that have exactly its features.
        backward: Adds the backward pass of the same calls.

    Returns:
        The ``folder``, how many ``kernels`` were asked for, and how many had to be ``compiled``.

    Raises:
        RuntimeError: The folder cannot be written, or there is no compiler.
    """
    if not isinstance(folder, (str, os.PathLike, type(None))):
        raise TypeError(f"folder is {folder!r}, but it must be a path or None")
    causal = None if causal is None else as_bool("causal", causal)
    backward = as_bool("backward", backward)
    from tileattn._ops.progress import ProgressBar

    with ProgressBar() as bar:
        result = _core.precompile(
            [_architecture(name) for name in listed(architectures)],
            None if folder is None else os.path.expanduser(folder),  # noqa: PTH111 (Path("") is ".")
            None if dtype is None else _core.DType[_core.field_value("dtype", dtype)],
            [as_int("a head dim", dim) for dim in _filter("head_dims", head_dims)],
            causal,
            [as_config(config) for config in _filter("configs", configs)],
            [] if features is None else [_combination(entry) for entry in listed(features)],
            backward,
            partial(bar, "compiling"),
        )
    return Precompiled(*result)


def warm_up(examples: Callable[[], object]) -> int:
    """Loads every kernel that calls like the examples can need, so that none of them waits later.

    Args:
        examples: A function that makes a call of each kind, with the real dtypes, heads, head dims,
            page size and options. The batch and the lengths may be tiny, but not empty.

    Returns:
        How many attention kernels those calls get with all batch sizes and lengths. They are
        compiled on all cores, unless the kernel cache has them. Calls on the CPU need none.
    """
    if not callable(examples):
        raise TypeError(
            f"examples is a {type(examples).__name__}, but it must be a function that makes calls"
        )
    return _core.warm_up(examples)


def _filter(name: str, wanted: object) -> list[object]:
    if wanted is None:
        return []
    if values := listed(wanted):
        return values
    raise ValueError(f"{name} is empty, which leaves nothing to compile; pass None for all")


def _architecture(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an architecture is {name!r}, but it must be a str such as 'sm_90a'")
    return name


def _combination(entry: object) -> str:
    if not isinstance(entry, str):
        raise TypeError(
            f"features has {entry!r}, but an entry must be a str such as 'window+sinks'"
        )
    return entry
