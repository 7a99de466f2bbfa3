"""The ``tileattn`` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from tileattn import __version__
from tileattn._cli import bench, configs, info, inspect, precompile, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tileattn", description="Exact attention, tile by tile.")
    parser.add_argument("--version", action="version", version=f"tileattn {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (bench, tune, configs, inspect, precompile, info):
        name, summary = command.__name__.rpartition(".")[2], command.SUMMARY
        command.configure(commands.add_parser(name, help=summary, description=summary))

    try:
        try:
            arguments = parser.parse_args(argv)
            return int(arguments.run(arguments))
        finally:
            _flush_output()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        print("tileattn:", *map(str.strip, str(error).splitlines()), file=sys.stderr)
        return 1


def _flush_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # Python would try the same bytes again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
