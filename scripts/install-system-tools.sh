#!/usr/bin/env bash
# Installs one thing with the system's package manager, unless it works already.
# Usage: install-system-tools.sh aarch64 | compiler | googletest | python INTERPRETER
set -euo pipefail

has_compiler() {
  echo '#include <ranges>
        static_assert(std::ranges::range<int[1]>);' |
    ${CXX:-c++} -std=c++20 -fsyntax-only -x c++ -
}

has_python() {
  "$1" - <<'PYTHON'
import importlib.util, pathlib, sys, sysconfig, venv
assert sys.version_info >= (3, 10)
assert pathlib.Path(sysconfig.get_path("include"), "Python.h").exists()
assert importlib.util.find_spec("ensurepip") or importlib.util.find_spec("pip")
PYTHON
}

has_googletest() (
  probe=$(mktemp -d)
  trap 'rm -rf "$probe"' EXIT
  echo 'cmake_minimum_required(VERSION 3.20)
        project(probe CXX)
        find_package(GTest 1.11 CONFIG REQUIRED)
        get_target_property(type GTest::gmock TYPE)' >"$probe/CMakeLists.txt"
  cmake -S "$probe" -B "$probe/build" -G Ninja
)

has_aarch64() {
  CXX=aarch64-linux-gnu-g++ has_compiler && qemu-aarch64 --version &&
    [[ -f ${GOOGLETEST_SOURCES:-/usr/src/googletest}/CMakeLists.txt ]]
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# shellcheck disable=SC2086  # each of these variables is a list of words
install_packages() {
  if command -v apt-get >/dev/null; then
    as_root apt-get update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $apt
  elif command -v dnf >/dev/null; then
    as_root dnf install -y $dnf
  elif command -v pacman >/dev/null; then
    as_root pacman -S --needed --noconfirm $pacman
  else
    return 1
  fi
}

tool=${1:-}
case $tool in
  aarch64)
    wanted="aarch64-linux-gnu-g++, qemu-aarch64 and GoogleTest's sources (GOOGLETEST_SOURCES names them)"
    apt="g++-aarch64-linux-gnu qemu-user googletest" dnf="gcc-c++-aarch64-linux-gnu qemu-user"
    pacman="aarch64-linux-gnu-gcc qemu-user gtest" ;;
  compiler)
    wanted="a C++20 compiler (g++ 11 or clang++ 16, or newer; CXX chooses one)"
    apt="g++" dnf="gcc-c++" pacman="gcc" ;;
  python)
    wanted="Python 3.10 or newer with its headers and venv (PYTHON chooses one)"
    apt="python3 python3-dev python3-venv" dnf="python3 python3-devel" pacman="python" ;;
  googletest)
    wanted="GoogleTest and GoogleMock 1.11 or newer (CMAKE_PREFIX_PATH may point to them)"
    apt="libgtest-dev libgmock-dev" dnf="gtest-devel gmock-devel" pacman="gtest" ;;
  *)
    echo "usage: $0 aarch64 | compiler | googletest | python INTERPRETER" >&2
    exit 2 ;;
esac
shift

"has_$tool" "$@" &>/dev/null && exit
echo "Installing $wanted"
install_packages && "has_$tool" "$@" >/dev/null && exit
echo "tileattn needs $wanted. Please install that, then run make again." >&2
exit 1
