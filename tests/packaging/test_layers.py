"""Includes point downwards only."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

PUBLIC = ["tileattn/"]
# The public headers that include nothing and are embedded along with the device code.
EMBEDDED_PUBLIC = [r"tileattn/dtype\.hpp", r"tileattn/\w+_config\.hpp"]

# For each layer, patterns for the start of the project's headers that it may include.
MAY_INCLUDE = {
    "include/tileattn": PUBLIC,
    "src/api": [*PUBLIC, "api/", "cuda/", "cpu/", "runtime/", "core/", "util/"],
    "src/cuda": [*PUBLIC, "cuda/", "cpu/", "runtime/", "core/", "util/", "device/shared/"],
    "src/cpu": [*PUBLIC, "cpu/", "core/", "util/", "device/shared/"],
    "src/runtime": [r"tileattn/error\.hpp", "runtime/", "util/"],
    "src/core": [*PUBLIC, "core/", "util/", "device/shared/"],
    "src/util": [r"tileattn/error\.hpp", "util/"],
    "src/device/kernels": [*EMBEDDED_PUBLIC, "device/"],
    "src/device/attention": [*EMBEDDED_PUBLIC, "device/(attention|tile|ptx|shared)/"],
    "src/device/tile": [*EMBEDDED_PUBLIC, "device/(tile|ptx|shared)/"],
    "src/device/ptx": [*EMBEDDED_PUBLIC, "device/(ptx|shared)/"],
    "src/device/shared": [*EMBEDDED_PUBLIC, "device/shared/"],
}

INCLUDE = re.compile(r'^\s*#\s*include\s*(["<][^">]+[">])', re.MULTILINE)
PROJECT_HEADER = re.compile(r'"|<(tileattn|api|cuda|cpu|runtime|core|util|device)/')
CUDA_HEADER = re.compile(r'["<](cuda[\w.]*|nvrtc)\.h')
ASSEMBLY = re.compile(r"\b(asm|__asm|__asm__)\b\s*(volatile|__volatile__)?\s*\(")


def sources(*folders: str) -> list[Path]:
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    found = [file.relative_to(ROOT) for file in files if file.suffix in {".cpp", ".hpp", ".cuh"}]
    assert found, f"no sources in {folders}"
    return found


def text_of(file: Path) -> str:
    return (ROOT / file).read_text("utf-8")


def includes(files: list[Path]) -> Iterator[tuple[Path, str]]:
    """Each file with each header that it includes, still in its quotes or brackets."""
    return ((file, header) for file in files for header in INCLUDE.findall(text_of(file)))


def test_every_source_is_in_a_layer() -> None:
    assert set(sources("include", "src")) == set(sources(*MAY_INCLUDE))


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_a_layer_includes_only_those_beneath_it(layer: str) -> None:
    allowed = re.compile("|".join(MAY_INCLUDE[layer]))
    assert not [
        (file, header)
        for file, header in includes(sources(layer))
        if PROJECT_HEADER.match(header) and (".." in header or not allowed.match(header[1:]))
    ]


def test_what_nvrtc_compiles_includes_only_embedded_headers() -> None:
    is_embedded = re.compile("|".join(["device/", *EMBEDDED_PUBLIC])).match
    public = [file for file in sources("include") if is_embedded(f"tileattn/{file.name}")]
    assert not [
        (file, header)
        for file, header in includes(sources("src/device") + public)
        if not is_embedded(header[1:])
    ]


def test_only_the_runtime_includes_cuda_headers() -> None:
    files = includes(sources("include", "python", "src"))
    users = {file.parent for file, header in files if CUDA_HEADER.match(header)}
    assert users == {Path("src/runtime")}


def test_only_the_ptx_layer_holds_inline_assembly() -> None:
    files = sources("include", "python", "src")
    users = {file.parent for file in files if ASSEMBLY.search(text_of(file))}
    assert users == {Path("src/device/ptx")}
