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

PINNED_BY_TORCH_2_4 = "nvidia-cuda-nvrtc-cu12==12.1.105"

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


def check_installing(requirement: str | Path, folder: Path) -> Path:
    """Returns the environment's folder of programs."""
    programs = new_environment(folder)
    run(programs / "pip", "install", requirement, cwd=folder)
    run(programs / "python", "-c", FIRST_CALL, cwd=folder)
    assert "bench" in run(programs / "tileattn", "--help", cwd=folder)
    assert not list(folder.glob("venv/lib/*/site-packages/nvidia*"))
    assert not list(folder.glob("venv/lib/*/site-packages/torch"))
    return programs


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


def test_installs_from_a_wheel_and_then_each_extra(wheel: Path, tmp_path: Path) -> None:
    programs = check_installing(wheel, tmp_path)
    for requirements, folder in [
        ([f"{wheel}[cu12]", PINNED_BY_TORCH_2_4], "cuda_nvrtc"),
        ([f"{wheel}[cu13]"], "cu13"),
    ]:
        run(programs / "pip", "install", *requirements, cwd=tmp_path)
        assert list(tmp_path.glob(f"venv/lib/*/site-packages/nvidia/{folder}/lib/libnvrtc.so.*"))
        assert "\ncompiler  NVRTC" in run(programs / "tileattn", "info", cwd=tmp_path)


def test_the_wheel_holds_only_the_typed_package(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    files = [Path(name) for name in names if ".dist-info/" not in name]
    assert {file.parts[0] for file in files} == {"tileattn"}
    assert {file.suffix for file in files} == {".py", ".pyi", ".so", ".typed"}
