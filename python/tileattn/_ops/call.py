"""The arguments of a call as they travel to the binding, which follow its table of options."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tileattn import _core

DENSE, PACKED, PAGED = _core.CALL_KINDS

# What attention_paged calls these fields.
PAGED_NAMES = {"k": "k_cache", "v": "v_cache", "cu_seqlens": "cu_seqlens_q"}

FUNCTIONS = tuple(option.name for option in _core.OPTIONS if option.kind == "function")

DIFFERENTIABLE_COUNT = 3 + sum(option.has_gradient for option in _core.OPTIONS)
ARRAY_COUNT = _core.CALL_FIELDS.index("q_offset") + 1

if TYPE_CHECKING:

    class Call(tuple[Any, ...]):
        _fields: tuple[str, ...]
        _field_defaults: dict[str, Any]

        def __init__(self, *fields: Any, **named_fields: Any) -> None: ...
        def __getattr__(self, field: str) -> Any: ...
        def _replace(self, **fields: Any) -> Call: ...

else:
    # Its fields are q, k, v, the options, `kind`, `return_lse`, `return_max_scores` and `out`.
    # None of them has been checked, and an array is a framework's or its `_core.View`. Below the
    # public functions, each of FUNCTIONS is a `Trace`.
    _DEFAULTS = {"flag": False, "probability": 0.0}
    _OPTION_DEFAULTS = [_DEFAULTS.get(option.kind) for option in _core.OPTIONS]
    Call = collections.namedtuple(
        "Call", _core.CALL_FIELDS, defaults=[*_OPTION_DEFAULTS, DENSE, False, False, None]
    )


def name_in(call: Call, field: str) -> str:
    """What the call's public function calls the field."""
    return PAGED_NAMES.get(field, field) if call.kind == PAGED else field


def named_arguments(call: Call) -> Iterable[tuple[str, Any]]:
    return zip([name_in(call, field) for field in Call._fields], call, strict=True)


def requested(out: Any, lse: Any, returns_lse: bool, maxima: Sequence[Any]) -> Any:
    """What a public function returns. `maxima` is empty unless the largest scores are wanted."""
    if returns_lse:
        return out, lse, *maxima
    return (out, *maxima) if maxima else out


class Signature:
    """Makes a `record`, which is a named tuple, from the values of the fields in `names`."""

    def __init__(self, record: Any, names: Iterable[str] | None = None) -> None:
        self.record = record
        self.names = tuple(names or record._fields)
        self._defaults = tuple(record._field_defaults.values())
        places = {name: i for i, name in enumerate((*record._field_defaults, *self.names))}
        self._pick = operator.itemgetter(*(places[field] for field in record._fields))

    def bind(self, values: tuple[Any, ...]) -> Any:
        """Keywords would take three times as long."""
        return tuple.__new__(self.record, self._pick(self._defaults + values))


class Results(NamedTuple):
    """What the forward returned, and the loss's gradients with respect to that."""

    out: Any
    lse: Any
    saved: Any  # if None, the forward runs again
    d_out: Any
    d_lse: Any = None


class Gradients(NamedTuple):
    """New contiguous arrays. `d_bias` and `d_sinks` are float32 unless they have the dtype of q."""

    d_q: Any
    d_k: Any
    d_v: Any
    d_bias: Any = None
    d_sinks: Any = None
    d_captured: Any = None  # for each array of score_mod's trace, a float32 one or None


class Append(NamedTuple):
    """The arguments of `append_kv`, in the order of the binding and of the operator."""

    k_cache: Any
    v_cache: Any
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    rotary_interleaved: bool
    seqlens_k: Any
    page_table: Any
    cu_seqlens: Any
    check: bool
    slots: Any
    k_scale: Any
    v_scale: Any


class Rope(NamedTuple):
    """The arguments of `apply_rope`, in the order of the operator."""

    x: Any
    cos: Any
    sin: Any
    positions: Any
    interleaved: bool


class Classify(NamedTuple):
    """The checked arguments of `block_mask`, in the order of the operator."""

    like: Any
    batch: int
    heads: int
    seq_q: int
    seq_k: int
    q_offset: int
    mask_mod: Any  # a Trace

    def table_shape(self) -> tuple[int, ...]:
        rows, columns = _core.BLOCK_SIZE
        return self.batch, self.heads, -(-self.seq_q // rows), -(-self.seq_k // columns)


class Merge(NamedTuple):
    outs: Any
    lses: Any
