"""Each way of installing gives a package that works in a new environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).resolve().parents[2]

# Zero queries weigh every key alike.
FIRST_CALL = """
import sys
import numpy as np
import tileattn

v = np.random.default_rng(0).standard_normal((1, 9, 2, 16), dtype=np.float32)
out = tileattn.attention(np.zeros_like(v), v, v)
np.testing.assert_allclose(out[:, 0], v.mean(axis=1), atol=1e-5)
assert tileattn.__file__.startswith(sys.prefix), tileattn.__file__
"""


def run(*command: str | Path, cwd: Path, cmake_args: str = "") -> str:
    not_a_users = {"PYTHONPATH", "PIP_CONSTRAINT", "CMAKE_CXX_COMPILER_LAUNCHER"}
    environment = {name: value for name, value in os.environ.items() if name not in not_a_users}
    environment["CMAKE_ARGS"] = cmake_args
    environment["SKBUILD_CMAKE_BUILD_TYPE"] = "None"  # unoptimised code builds much faster
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder: Path) -> Path:
    """Returns its folder of programs."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    return folder / "venv/bin"


def check_installing(requirement: str | Path, folder: Path) -> None:
    programs = new_environment(folder)
    run(programs / "pip", "install", requirement, cwd=folder)
    run(programs / "python", "-c", FIRST_CALL, cwd=folder)
    assert "bench" in run(programs / "tileattn", "--help", cwd=folder)
    assert list(folder.glob("venv/lib/*/site-packages/nvidia/cu13/lib/libnvrtc.so.13"))
    assert not list(folder.glob("venv/lib/*/site-packages/torch"))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A repository whose one commit is the working tree, uncommitted changes included."""
    copy = tmp_path_factory.mktemp("checkout") / "tileattn"
    generated = shutil.ignore_patterns(
        ".git", ".venv", "build", "dist", "__pycache__", "pytest-cache-*", ".*_cache"
    )
    shutil.copytree(ROOT, copy, ignore=generated)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *author, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """`build` makes the sdist and then the wheel from that, so a file left out of it shows."""
    folder = tmp_path_factory.mktemp("wheel")
    programs = new_environment(folder)
    run(programs / "pip", "install", "build", cwd=folder)
    build = [programs / "python", "-m", "build", "--outdir", folder, checkout]
    run(*build, cwd=folder, cmake_args="-DTILEATTN_UNITY_BUILD=OFF")
    (built,) = folder.glob("*.whl")
    return built


def test_installs_from_git(checkout: Path, tmp_path: Path) -> None:
    """pip clones it and builds that folder, so this covers `pip install .` too."""
    check_installing(f"git+{checkout.as_uri()}", tmp_path)


def test_installs_from_a_wheel(wheel: Path, tmp_path: Path) -> None:
    check_installing(wheel, tmp_path)


def test_the_wheel_holds_only_the_typed_package(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    files = [Path(name) for name in names if ".dist-info/" not in name]
    assert {file.parts[0] for file in files} == {"tileattn"}
    assert {file.suffix for file in files} == {".py", ".pyi", ".so", ".typed"}
