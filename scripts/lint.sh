#!/usr/bin/env bash
# Runs every linter, even after one has failed.
# Usage: lint.sh FOLDER_OF_COMPILE_COMMANDS JOBS
set -uo pipefail
cd "$(dirname "$0")/.." || exit

compile_commands=$1
jobs=$2
failed=()

check_cpp_format() { scripts/cpp-files.sh | xargs clang-format --dry-run --Werror; }

unity_files() {
  grep -o '"file": ".*/Unity/.*"' "$compile_commands/compile_commands.json" | cut -d'"' -f4 |
    grep -v nanobind-static
}

# Those that no unity file includes, less the CUDA example, whose headers only a toolkit has.
lone_files() {
  local united file
  united=$(unity_files | xargs -d '\n' cat)
  scripts/cpp-files.sh | grep '\.cpp$' | grep -v '^examples/cpp/cuda' | while read -r file; do
    [[ $united == *"/$file\""* ]] || echo "$file"
  done
}

# To clang-tidy, what a unity file includes is a header.
check_cpp() {
  { unity_files && lone_files; } |
    xargs -d '\n' -n 1 -P "$jobs" clang-tidy --quiet -p "$compile_commands" \
      --config-file=.clang-tidy --checks=-bugprone-suspicious-include \
      --header-filter='/(include/tileattn|python|src|tests)/.*\.(cpp|hpp|cuh)$'
}

check_cpp_format || failed+=(clang-format)
ruff check || failed+=("ruff check")
ruff format --check || failed+=("ruff format")
mypy || failed+=(mypy)
check_cpp || failed+=(clang-tidy)

for linter in "${failed[@]}"; do echo "failed: $linter" >&2; done
((${#failed[@]} == 0))
