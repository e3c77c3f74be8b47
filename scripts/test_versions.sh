#!/usr/bin/env bash
# The tests that need no backend, on conda-forge's Pythons. Each line is a Python and a way to resolve the dependencies.
set -euo pipefail
while read -r python resolution; do
  prefix="$PWD/.venv-conda-$python"
  [ -d "$prefix" ] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "python=$python" </dev/null
  .venv/bin/uv pip install --quiet --python "$prefix/bin/python" --resolution "$resolution" --editable .
  .venv/bin/uv pip install --quiet --python "$prefix/bin/python" pytest pytest-xdist hypothesis \
    attrs cloudpickle httpx numpy pandas pydantic
  echo "conda-forge's Python $python, $resolution:"
  .venv/bin/python scripts/loopback_only.py "$prefix/bin/python" -m pytest -q -n 3 --ignore tests/slow \
    -m "not extras and not slow" </dev/null
done <<'MATRIX'
3.10 lowest-direct
3.15 highest
MATRIX
