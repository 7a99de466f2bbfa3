"""tileattn as an attention back end of Hugging Face diffusers."""

import typing as _typing

from tileattn import _optional

__all__ = ["register"]


def register() -> None:
    """Lets ``model.set_attention_backend`` and ``attention_backend`` take the name "tileattn".

    Raises:
        ImportError: torch or diffusers 0.44 or later is not installed.
    """
    _optional.require(__name__, "torch")
    version = _optional.require(__name__, "diffusers").__version__
    if tuple(map(int, version.split(".")[:2])) < (0, 44):
        raise ImportError(
            f"diffusers is {version}, but tileattn needs version 0.44 or later; "
            "run `pip install --upgrade diffusers`"
        )
    from tileattn.diffusers import _attention

    dispatch = _optional.require(__name__, "diffusers.models.attention_dispatch")
    name = _member(dispatch.AttentionBackendName, "tileattn")
    registry = dispatch._AttentionBackendRegistry
    registry.register(name, supports_context_parallel=True)(_attention.attend)


def _member(names: _typing.Any, value: str) -> _typing.Any:
    """diffusers accepts only the members of an enum, and Python has no public way to add one."""
    key = value.upper()
    if key not in names.__members__:
        member: _typing.Any = str.__new__(names, value)
        member._name_, member._value_ = key, value
        setattr(names, key, member)  # first, because an enum refuses to set a member's name
        names._member_names_.append(key)
        names._member_map_[key] = names._value2member_map_[value] = member
    return names[key]
