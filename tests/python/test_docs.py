"""The README and the manual are true to the code. docs/testing.md lists the kinds of block."""

import argparse
import ast
import collections
import functools
import importlib
import inspect
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

import tileattn
from tileattn._cli import main as _cli

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
INSTALL = ROOT / "docs" / "install.md"
TROUBLESHOOTING = ROOT / "docs" / "troubleshooting.md"
CPP_BLOCK_TESTS = ROOT / "tests" / "manual" / "manual_test.cpp"

FENCED = re.compile(r"^ *```(?P<kind>[^\n]*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
KINDS = {"", "cmake", "console", "cpp", "python", "python gpu", "python signature", "sh"}


class Block(NamedTuple):
    place: str
    kind: str
    code: str


def read(path):
    return path.read_text(encoding="utf-8")


def blocks_of(page):
    text = read(page)
    for match in FENCED.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield Block(f"{page.name}:{line}", match["kind"], match["code"])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def blocks(*kinds):
    found = [block for block in BLOCKS if block.kind in kinds]
    assert found, f"there is no block of {kinds}"
    return found


def test_no_block_escapes_by_a_misspelt_kind():
    assert [block.place for block in BLOCKS if block.kind not in KINDS] == []


def prose(page):
    return FENCED.sub("", read(page))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them, which numbers a heading that is repeated."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert links(page)
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links(README))


def examples():
    for block in blocks("python", "python gpu"):
        marks = [pytest.mark.pretrained] if "from_pretrained" in block.code else []
        if block.kind == "python gpu" or '"cuda"' in block.code:
            yield pytest.param(block.code, id=f"{block.place}-gpu", marks=[*marks, pytest.mark.gpu])
        if block.kind == "python":
            small = block.code.replace('"cuda"', '"cpu"').replace("4096", "64")
            yield pytest.param(small, id=f"{block.place}-cpu", marks=marks)


@pytest.fixture
def lone_rank(monkeypatch):
    """Stands in for torchrun: a process group has just this process."""
    distributed = pytest.importorskip("torch").distributed
    alone = functools.partial(
        distributed.init_process_group, store=distributed.HashStore(), rank=0, world_size=1
    )
    monkeypatch.setattr(distributed, "init_process_group", alone)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if distributed.is_initialized():
        distributed.destroy_process_group()


@pytest.mark.filterwarnings("error:tileattn leaves")
@pytest.mark.usefixtures("lone_rank")
@pytest.mark.parametrize("code", list(examples()))
def test_example_holds(code, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    if "import jax" in code:
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU
        pytest.importorskip("jax")
    tree = ast.parse(code)
    assert any(isinstance(node, ast.Assert) for node in tree.body), "it must state a result"
    exec(compile(tree, "<example>", "exec"), {"__name__": "__main__"})


def test_every_cpp_block_is_compiled():
    included = re.findall(r'^#include "(\w+)\.inc"', read(CPP_BLOCK_TESTS), re.MULTILINE)
    pages = collections.Counter(block.place.partition(".")[0] for block in blocks("cpp"))
    assert included == [f"{page}_{n + 1}" for page, count in pages.items() for n in range(count)]


def listings():
    for block in blocks("python signature"):
        for listing in re.split(r"\n(?=\S)", block.code.strip()):
            name = listing.partition("(")[0]
            yield pytest.param(name, listing.removeprefix(name), id=name)


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@pytest.mark.parametrize(("name", "parameters"), list(listings()))
def test_signature_is_the_real_one(name, parameters):
    pytest.importorskip("torch")
    if name.startswith("tileattn.jax."):
        pytest.importorskip("jax")
        importlib.import_module("tileattn.jax")
    namespace = {"tileattn": tileattn}
    exec(f"def listed{parameters}: ...", namespace)
    assert parameters_of(namespace["listed"]) == parameters_of(eval(name, namespace))


def test_ulysses_has_the_arguments_of_ring_attention():
    pytest.importorskip("torch")
    ring, ulysses = tileattn.distributed.ring_attention, tileattn.distributed.ulysses_attention
    assert parameters_of(ulysses) == parameters_of(ring)


def commands():
    for block in blocks("sh", "console"):
        prompt = r"\$ " if block.kind == "console" else ""
        pattern = rf"^{prompt}(?:\w+=\S+ +)*tileattn (.*)"
        for line in re.findall(pattern, block.code.replace("\\\n", " "), re.MULTILINE):
            yield pytest.param(shlex.split(line, comments=True), id=block.place)


@pytest.mark.parametrize("words", list(commands()))
def test_command_parses(words, monkeypatch):
    parse, parsed = argparse.ArgumentParser.parse_args, []

    def parse_and_run_nothing(parser, argv):
        parsed.append(parse(parser, argv).command)
        return argparse.Namespace(run=lambda _: 0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_run_nothing)
    assert _cli.main(words) == 0
    assert parsed == words[:1]


@functools.cache
def sources():
    """The product's code, with neighbouring string literals joined."""
    patterns = ["src/**/*.cpp", "src/**/*.hpp", "python/**/*.cpp", "python/**/*.py"]
    text = "\n".join(read(path) for pattern in patterns for path in ROOT.glob(pattern))
    return re.sub(r'"\s+f?"', "", text)


def test_quoted_messages_are_in_the_sources():
    tables = prose(TROUBLESHOOTING).partition("\n## Messages\n")[2]
    cells = re.findall(r"^\| (`[^|]*)\|", tables, re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall("`([^`]+)`", cell)]
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert parts
    assert [part for part in parts if part not in sources()] == []


def test_the_environment_variables_are_those_that_are_read():
    listed = re.findall(r"^\| `(TILEATTN_\w+)` \|", prose(INSTALL), re.MULTILINE)
    assert set(listed) == set(re.findall(r'(?:getenv|environment)\("(TILEATTN_\w+)"', sources()))
