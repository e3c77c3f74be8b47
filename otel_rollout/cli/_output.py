"""Printing. A run's text is untrusted, so it reaches the terminal only as plain text with its controls spelled out."""

import contextlib
import csv
import functools
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.style import Style
from rich.table import Table
from rich.text import Text

from otel_rollout._base.log import printable
from otel_rollout._payload.number_lists import non_finite_name
from otel_rollout.analysis._json_output import standard_json

_PROGRESS_LINE_S = 5
json_line = json.JSONEncoder(ensure_ascii=False, default=str).encode


def console() -> Console:
    # A pipe has no width, and folding there would only break `grep`.
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250)


def as_text(value: Any, limit: int | None = None) -> str:
    if isinstance(value, str):
        text = value
    elif isinstance(value, float) and not math.isfinite(value):
        text = non_finite_name(value)
    elif isinstance(value, float):
        text = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    elif isinstance(value, (dict, list)):
        text = json_line(value)
    else:
        text = "-" if value is None else str(value)
    if limit and len(text) > limit:
        text = f"{text[:limit]}… [{len(text) - limit} more characters]"
    return printable(text)


def line(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def lines(styled: Iterable[tuple[str, str]]) -> None:
    """Many lines, each with its style. rich would take a millisecond for each."""
    if console().color_system is None:
        shown = printable("".join([f"{text}\n" for text, _ in styled]))
    else:
        codes = functools.cache(Style.parse)
        shown = "".join([f"{codes(style or 'none').render(printable(text))}\n" for text, style in styled])
    sys.stdout.write(shown)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        drawn.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(as_text(value)) for value in row))
    if title:
        line(f"\n{title}", "bold")
    console().print(drawn)


def table_of(title: str, columns: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> None:
    """`columns` maps headings to keys. A column with nothing in it is left out, and so is a table."""
    filled = {heading: key for heading, key in columns.items() if any(row.get(key) is not None for row in rows)}
    if rows:
        table(title, list(filled), ([row.get(key) for key in filled.values()] for row in rows))


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, float], None]]:
    """Gives a function that takes how much is done, and of how much. A log gets ten lines at most."""
    stderr = Console(stderr=True)
    told_at, told_share = time.monotonic(), -1.0

    def update(done: float, total: float) -> None:
        nonlocal told_at, told_share
        bars.update(bar, completed=done, total=total, visible=True)
        is_due = (
            time.monotonic() - told_at > _PROGRESS_LINE_S and abs((share := done / (total or 1)) - told_share) > 0.1
        )
        if is_due and not stderr.is_terminal:
            told_at, told_share = time.monotonic(), share
            click.echo(f"{label}: {share:.0%}", err=True)

    bars = Progress(console=stderr, transient=True)
    bar = bars.add_task(label, visible=False)
    with bars if stderr.is_terminal else contextlib.nullcontext():
        yield update


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    if isinstance(value, dict | list):
        value = as_text(value)
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return ("'" if is_formula else "") + printable(value)


def print_csv(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(sys.stdout).writerows(map(_cell, values) for values in (columns, *rows))


def print_json(value: Any) -> None:
    """In ASCII."""
    click.echo(json.dumps(standard_json(value), default=str))
