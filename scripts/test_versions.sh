#!/usr/bin/env bash
# Each line is a Python and a way to resolve the dependencies. uv must be able to find those Pythons.
set -euo pipefail
while read -r python resolution; do
  venv=".venv-$python-$resolution"
  .venv/bin/uv venv --quiet --clear --python "$python" "$venv"
  .venv/bin/uv pip install --quiet --python "$venv" --resolution "$resolution" --editable .
  .venv/bin/uv pip install --quiet --python "$venv" pytest hypothesis numpy pandas pydantic
  echo "Python $python, $resolution:"
  .venv/bin/python scripts/loopback_only.py "$venv/bin/pytest" -q --ignore tests/slow -m "not extras" </dev/null
done <<'MATRIX'
3.10 lowest-direct
3.12 highest
MATRIX
