"""The public tuner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tileattn import _core
from tileattn._arguments import as_bool, as_int, listed, wrong_type
from tileattn._core import Config
from tileattn._ops.configs import as_config, configs


@dataclass(frozen=True)
class Trial:
    """How one candidate fared. It has either times or a reason for having been dropped."""

    config: Config
    seconds: float | None
    tflops: float | None
    dropped_because: str | None
    outcome: str = "timed"  # or "cannot_run", "spills" or "wrong"


def tune(
    shape: Sequence[int],
    *,
    dtype: object = "bf16",
    causal: bool = False,
    seq_k: int | None = None,
    kv_heads: int | None = None,
    space: str | Iterable[Config | str] | None = None,
    device: int = 0,
    save: bool = True,
) -> list[Trial]:
    """Finds the fastest GPU kernel for a shape, and saves it for later calls of the shape's class.

    Args:
        shape: That of the queries: (batch, seq_q, heads, dim).
        dtype: ``"fp16"``, ``"bf16"``, ``"e4m3"``, or a framework's name for one of them.
        causal: Whether the calls have a causal mask.
        seq_k: The number of keys, if it is not ``seq_q``.
        kv_heads: The number of key and value heads, if it is not ``heads``.
        space: The name of a space, or the configs to try; by default the widest space of the
            GPU's family. The config that the library would choose now always takes part.
        device: The GPU's index.
        save: Whether the winner goes to the tuning table.

    Returns:
        A trial for each candidate: the fastest first, the dropped ones last.
    """
    if not isinstance(shape, Sequence):
        raise wrong_type("shape", shape, "a sequence (batch, seq_q, heads, dim), such as q.shape")
    if len(shape) != 4:
        raise ValueError(f"shape is {shape!r:.80}, but it must be (batch, seq_q, heads, dim)")
    if dtype is None:
        raise TypeError("dtype is None, but it must be 'fp16', 'bf16' or 'e4m3'")
    batch, seq_q, heads, dim = (as_int("a size of shape", size) for size in shape)
    seq_k = seq_q if seq_k is None else as_int("seq_k", seq_k)
    kv_heads = heads if kv_heads is None else as_int("kv_heads", kv_heads)
    sizes = (batch, seq_q, seq_k, heads, kv_heads, dim)
    checked = _core.Shape(dtype, *sizes, as_bool("causal", causal))
    candidates = [] if space is None else _candidates(space, dtype, checked.d_head)

    from tileattn._ops.progress import ProgressBar

    with ProgressBar() as bar:
        ranking = _core.tune(
            checked, candidates, as_int("device", device), as_bool("save", save), bar
        )
    return [
        Trial(
            config,
            seconds,
            checked.flops / seconds / 1e12 if seconds else None,
            why or None,
            outcome.name,
        )
        for config, seconds, why, outcome in ranking
    ]


def _candidates(space: str | Iterable[Config | str], dtype: object, d_head: int) -> list[Config]:
    if isinstance(space, str):
        return configs(space, dtype=dtype, d_head=d_head)
    chosen = listed(space)
    if not chosen:
        raise ValueError("space is empty, but it must hold at least one config")
    return [as_config(config) for config in chosen]
