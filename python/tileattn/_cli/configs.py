"""``tileattn configs``."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

from tileattn import _core
from tileattn._cli.options import parse_dtype, parse_size, several
from tileattn._ops.configs import configs

SUMMARY = "list the configs of a search space"

_ONE_OF_EACH_FAMILY = (_core.Config(), _core.Config(family="hopper"))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--space", default="classic", help="classic (the default), full, ladder or hopper"
    )
    parser.add_argument("--cpp", action="store_true", help="print C++ literals")
    filters = parser.add_argument_group(
        "filters", "Each takes a value, or several between commas. d_head defaults to 128."
    )
    for field in _core.field_names():
        owner = next(config for config in _ONE_OF_EACH_FAMILY if hasattr(config, field))
        parse, example = _KINDS[type(getattr(owner, field))]
        filters.add_argument(
            *dict.fromkeys([f"--{field}", f"--{field.lower().replace('_', '-')}"]),
            dest=field,
            type=several(parse),
            action="extend",
            metavar=example,
        )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    filters = {field: getattr(arguments, field) for field in _core.field_names()}
    found = configs(arguments.space, **filters)
    if not found:
        raise ValueError(f"no config of the {arguments.space} space passes all the filters at once")
    for config in found:
        print(config.to_cpp() if arguments.cpp else config)
    return 0


def _parse_flag(text: str) -> bool:
    if text.lower() in {"true", "on", "yes", "1"}:
        return True
    if text.lower() in {"false", "off", "no", "0"}:
        return False
    raise argparse.ArgumentTypeError(f"{text!r} is not true or false")


_KINDS: dict[type, tuple[Callable[[str], object], str]] = {
    str: (parse_dtype, "DTYPE"),
    int: (functools.partial(parse_size, least=0), "N"),
    bool: (_parse_flag, "BOOL"),
}
