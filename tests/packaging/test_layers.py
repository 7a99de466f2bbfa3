"""Includes and imports point downwards only."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The public headers that include nothing and are embedded along with the device code.
EMBEDDED_PUBLIC = [r"tileattn/dtype\.hpp", r"tileattn/\w+_config\.hpp"]
HOST = ["tileattn/", "util/", "core/", "device/shared/"]
LAUNCHER = [*HOST, "runtime/", "cuda/common/"]

# For each folder, patterns for the start of the headers that it may include, besides its own. The
# first match counts, so that any further folder in src/cuda or src/device/kernels is a family.
MAY_INCLUDE = {
    "include/tileattn": ["tileattn/"],
    "src/api": [*HOST, "runtime/", "cpu/", r"cuda/(common/|tools/|\w+\.hpp)"],
    "src/cuda/tools": [*LAUNCHER, "cpu/", r"cuda/\w+\.hpp"],
    "src/cuda": [*LAUNCHER, r"cuda/\w+/family\.hpp"],
    r"src/cuda/\w+": LAUNCHER,
    "src/cpu(/simd)?": [*HOST, "cpu/"],
    "src/runtime": [r"tileattn/error\.hpp", "util/"],
    r"src/core(/\w+)?": HOST,
    "src/util": [r"tileattn/(error|dtype)\.hpp"],
    r"src/device/kernels/\w+": [*EMBEDDED_PUBLIC, "device/(attention|tile|ptx|shared)/"],
    "src/device/kernels/sm90/wide": [
        *EMBEDDED_PUBLIC,
        "device/(attention|tile|ptx|shared|kernels/sm90)/",
    ],
    "src/device/attention": [*EMBEDDED_PUBLIC, "device/(tile|ptx|shared)/"],
    "src/device/tile": [*EMBEDDED_PUBLIC, "device/(ptx|shared)/"],
    "src/device/ptx": [*EMBEDDED_PUBLIC, "device/shared/"],
    "src/device/shared": EMBEDDED_PUBLIC,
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


def project_includes() -> Iterator[tuple[Path, str]]:
    for file, header in includes(sources("include", "src")):
        if PROJECT_HEADER.match(header):
            yield file, header[1:-1]


def layer_of(file: Path) -> str | None:
    return next((one for one in MAY_INCLUDE if re.fullmatch(one, file.parent.as_posix())), None)


def folder_of(header: str) -> Path:
    return Path("include" if header.startswith("tileattn/") else "src", header).parent


def test_every_source_is_in_a_layer() -> None:
    assert not [file for file in sources("include", "src") if layer_of(file) is None]


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_a_layer_includes_only_those_beneath_it(layer: str) -> None:
    allowed = re.compile("|".join(MAY_INCLUDE[layer]))
    assert not [
        (file, header)
        for file, header in project_includes()
        if layer_of(file) == layer and folder_of(header) != file.parent
        if ".." in header or not allowed.match(header)
    ]


def assert_no_cycle(edges) -> None:
    graph = defaultdict(set)
    for user, used in edges:
        graph[user] |= {used} - {user}
    assert len(list(TopologicalSorter(graph).static_order())) > 5  # it raises on a cycle


def test_the_folders_have_no_cycle() -> None:
    assert_no_cycle((file.parent, folder_of(header)) for file, header in project_includes())


def test_only_the_list_of_families_names_them() -> None:
    family = re.compile(r"cuda/(?!common|tools)\w+/")
    users = {
        file
        for file, header in project_includes()
        if family.match(header) and folder_of(header) != file.parent
    }
    assert users == {Path("src/cuda/families.cpp")}


def test_the_python_folders_have_no_cycle_on_import() -> None:
    package = ROOT / "python" / "tileattn"
    assert_no_cycle(
        (file.relative_to(package).parts[0].removesuffix(".py"), name.split(".")[1])
        for file in package.rglob("*.py")
        for node in ast.parse(file.read_text("utf-8")).body
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "tileattn"
        for name in (f"{node.module}.{alias.name}" for alias in node.names)
    )


def test_what_nvrtc_compiles_includes_only_embedded_headers() -> None:
    is_embedded = re.compile("|".join(["device/", *EMBEDDED_PUBLIC])).match
    public = [file for file in sources("include") if is_embedded(f"tileattn/{file.name}")]
    assert not [
        (file, header)
        for file, header in includes(sources("src/device") + public)
        if not is_embedded(header[1:]) and header != "<math.h>"  # which only the host includes
    ]


def test_only_the_runtime_includes_cuda_headers() -> None:
    files = includes(sources("include", "python", "src"))
    users = {file.parent for file, header in files if CUDA_HEADER.match(header)}
    assert users == {Path("src/runtime")}


def test_only_the_ptx_layer_holds_inline_assembly() -> None:
    files = sources("include", "python", "src")
    users = {file.parent for file in files if ASSEMBLY.search(text_of(file))}
    assert users == {Path("src/device/ptx")}
