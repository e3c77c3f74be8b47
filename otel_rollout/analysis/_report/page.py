"""Puts the page together. The run's text goes in only as JSON data, and the script shows it only as text."""

import base64
import hashlib
import string
from collections.abc import Sequence
from importlib import resources

from otel_rollout.analysis._database import Database
from otel_rollout.analysis._report.data import report_data, to_json


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def render_report(run: Database, steps: Sequence[int] = ()) -> tuple[str, list[str]]:
    """The HTML, and the labels of the steps that have detail in it."""
    data = report_data(run, steps)
    script = _asset("vendor/echarts.min.js") + "\n" + _asset("report.js")
    page = string.Template(_asset("report.html")).substitute(
        data=to_json(data),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page, [data["steps"][position]["label"] for position in sorted(map(int, data["details"]))]
