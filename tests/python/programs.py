"""Running a few lines of Python in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

PRELUDE = """
import tileattn
from backends import DeviceArrayBackend, random_inputs
gpu = DeviceArrayBackend()
"""


def start(program, *, wrapper=(), **variables):
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, [here, here / "ops", os.environ.get("PYTHONPATH", "")]))
    environment = os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in variables.items()}
    command = [*wrapper, sys.executable, "-c", PRELUDE + program]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def run(program, **options):
    return finish(start(program, **options))
