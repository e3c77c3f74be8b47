#!/usr/bin/env bash
# Usage: test_versions.sh PYTHON_VERSION RESOLUTION TEST...
# Installs the package on that Python of conda-forge, with uv's way to resolve its dependencies, and runs the tests.
set -euo pipefail
python=$1 resolution=$2
shift 2
prefix="$PWD/.venv-conda-$python"
[ -d "$prefix" ] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "python=$python"
.venv/bin/uv pip install --quiet --python "$prefix/bin/python" --resolution "$resolution" --editable .
.venv/bin/uv pip install --quiet --python "$prefix/bin/python" pytest pytest-xdist hypothesis \
  attrs cloudpickle httpx numpy pandas pydantic
.venv/bin/python scripts/loopback_only.py "$prefix/bin/python" -m pytest -q -n 3 --dist worksteal \
  -m "not extras and not slow" "$@"
