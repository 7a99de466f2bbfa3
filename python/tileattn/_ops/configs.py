"""The search spaces, with filters."""

from __future__ import annotations

import reprlib

from tileattn import _core
from tileattn._arguments import listed
from tileattn._core import Config


def configs(space: str = "classic", **field_filters: object) -> list[Config]:
    """Lists the configs of a search space.

    Args:
        space: ``"classic"``, the 40 a dtype that are usually worth timing; ``"full"``, which adds
            wider steps, more warps and those that may run out of registers; or ``"ladder"``, from
            the plainest kernel to the default one, one optimisation at a time. Those are of the
            Ampere family; ``"hopper"`` is the Hopper family.
        **field_filters: Any field of ``Config``, with the value or values to keep; None keeps
            all. ``d_head`` defaults to 128, and the ladder's ``dtype`` to fp16.

    Raises:
        ValueError: There is no such space, or none of its configs has one of the values.
        TypeError: There is no such field, or a value has the wrong type.
    """
    named = _space_named(space)
    filters = {
        field: list(dict.fromkeys(_core.field_value(field, value) for value in listed(values)))
        for field, values in field_filters.items()
        if values is not None
    }
    dtypes = [_core.DType[name] for name in filters.pop("dtype")] if "dtype" in filters else [None]
    members = [
        config
        for d_head in filters.pop("d_head", [128])
        for dtype in dtypes
        for config in _core.configs(named, dtype, d_head)
    ]
    for field, values in filters.items():
        if members and not hasattr(members[0], field):
            raise TypeError(f"the configs of the {named.name} space have no field {field!r}")
        offered = sorted({getattr(config, field) for config in members})
        if members and (missing := [value for value in values if value not in offered]):
            raise ValueError(
                f"no config of the {named.name} space has {field}={missing[0]}; "
                f"there it is {' or '.join(map(str, offered))}"
            )
    return [
        config
        for config in members
        if all(getattr(config, field) in values for field, values in filters.items())
    ]


def as_config(config: object) -> Config:
    if not isinstance(config, (Config, str)):
        raise TypeError(
            f"a config is {reprlib.repr(config)}, but it must be a Config or its short form"
        )
    return Config.parse(config) if isinstance(config, str) else config


def _space_named(name: object) -> _core.Space:
    for space in _core.Space:
        if isinstance(name, str) and name.strip().lower() == space.name:
            return space
    error = ValueError if isinstance(name, str) else TypeError
    names = ", ".join(repr(space.name) for space in _core.Space)
    raise error(f"space is {name!r}, but it must be one of {names}")
