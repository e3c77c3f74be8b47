import re
import shutil
import sys

import pytest

from otel_rollout._base.settings import VARIABLES
from otel_rollout.analysis import open_run
from otel_rollout.analysis._views import VIEWS
from tests.support.workspace import ROOT, notices

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STORED_RUN = ROOT / "tests/fixtures/format-1"
EXAMPLES = {
    f"{page.name} {number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(work, name):
    if "open_run" in EXAMPLES[name]:
        shutil.copytree(STORED_RUN, work.traces)
    assert "Traceback" not in work.call(sys.executable, "-c", EXAMPLES[name], OTEL_ROLLOUT_DIR=work.traces).stderr


def test_the_example_integration_traces_its_framework(work):
    page = (ROOT / "docs/frameworks.md").read_text()
    (work.path / "tinyrl").mkdir()
    for name, source in re.findall(r'```python title="(.*?)"\n(.*?)```', page, re.DOTALL):
        assert "otel_rollout._" not in source
        (work.path / name).write_text(source)
    ((group, entry),) = re.findall(r'```toml\n\[project.entry-points."(.*?)"\]\n(.*?)```', page, re.DOTALL)
    (info := work.path / "tinyrl_tracing-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tinyrl_tracing\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    assert notices(work.call(sys.executable, "train.py").stderr) == []
    assert work.sql("SELECT step, sample_index, reward, turns FROM rollouts ORDER BY rollout_n") == [
        (1, 7, 0, 1),
        (1, 7, 1, 1),
    ]
    assert list(work.json("summary")["phases"]) == ["gen"]
    assert work.json("show", "--best")["transcript"][-1] == {"role": "assistant", "content": "4"}


def test_each_sql_example_returns_rows(work):
    queries = [query for page in PAGES for query in re.findall(r"```sql\n(.*?)```", page.read_text(), re.DOTALL)]
    work.cli("demo", "--steps", 2, "--exporter", "none")
    assert queries
    for query in queries:
        rows = work.sql(query)
        assert rows, query
        assert None not in rows[0], query


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links
    assert not [link for link in links if not link.exists()]


def test_every_variable_and_column_is_documented(work):
    assert not [name for name in VARIABLES.values() if f"`{name}`" not in (ROOT / "docs/settings.md").read_text()]
    documented = dict(
        re.findall(r"^\| `(\w+)` \| `(\w+, .*)` \|$", (ROOT / "docs/analysis.md").read_text(), re.MULTILINE)
    )
    with open_run(shutil.copytree(STORED_RUN, work.traces)) as run:
        for view in VIEWS:
            columns = {row["column_name"] for row in run.sql(f'DESCRIBE "{view}"')}
            assert columns == {*documented[view].split(", "), "run_id", "experiment_name", "trial"}
