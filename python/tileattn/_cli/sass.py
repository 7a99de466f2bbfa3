"""A kernel's machine code, through NVIDIA's disassembler."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HOW_TO_INSTALL = "run `pip install nvidia-cuda-nvdisasm`, or put a CUDA toolkit's nvdisasm on PATH"

_LABEL = re.compile(r"\s*(\.L\w+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(\w+)(?:.*`\((\.L\w+)\))?")


class Opcodes(NamedTuple):
    """In the order of the listing, and without their modifiers or the padding."""

    kernel: list[str]
    main_loop: list[str]


def find_disassembler() -> str | None:
    return shutil.which("nvdisasm", path=os.pathsep.join(map(str, _tool_folders())))


def disassemble(cubin: bytes) -> str:
    tool = find_disassembler()
    if tool is None:
        raise RuntimeError(f"found no disassembler: {HOW_TO_INSTALL}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        result = subprocess.run([tool, "--print-code", file.name], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(
            f"{tool} failed ({result.stderr.strip()}). If it is older than the compiler, "
            f"{HOW_TO_INSTALL}"
        )
    return result.stdout


def opcodes_of(listing: str) -> Opcodes:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = []
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif (instruction := _INSTRUCTION.match(line)) and instruction[1] != "NOP":
            opcode, target = instruction.groups()
            opcodes.append(opcode)
            if opcode == "BRA" and target in labels:
                loops.append(opcodes[labels[target] :])
    return Opcodes(opcodes, _main_loop(loops))


def _main_loop(loops: list[list[str]]) -> list[str]:
    """The shortest loop with matrix instructions: a longer one has a mask, or holds this one."""
    # Rare paths are placed after the kernel's end, and their jumps back look like loops.
    candidates = [loop for loop in loops if _has_mma(loop) and "EXIT" not in loop]
    return min(candidates, key=len, default=[])


def _has_mma(opcodes: list[str]) -> bool:
    return any(opcode.endswith("MMA") for opcode in opcodes)


def _tool_folders() -> Iterator[Path]:
    yield from map(Path, filter(None, os.get_exec_path()))
    # cuobjdump cannot disassemble by itself, but it has an nvdisasm beside it.
    if cuobjdump := shutil.which("cuobjdump"):
        yield Path(cuobjdump).resolve().parent
    if toolkit := os.getenv("CUDA_HOME"):
        yield Path(toolkit, "bin")
    yield from (Path(layer, "nvidia/cu13/bin") for layer in sys.path if layer)
    yield Path("/usr/local/cuda/bin")
