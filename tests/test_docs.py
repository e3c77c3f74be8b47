import re
import sys

import pytest

from otel_rollout._base.settings import VARIABLES
from otel_rollout.analysis import open_run
from otel_rollout.analysis._views import VIEWS
from tests.support.workspace import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STORED_RUN = ROOT / "tests/fixtures/format-1"
EXAMPLES = {
    f"{page.name} {number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(work, name):
    directory = STORED_RUN if "open_run" in EXAMPLES[name] else work.traces
    assert "Traceback" not in work.call(sys.executable, "-c", EXAMPLES[name], OTEL_ROLLOUT_DIR=directory).stderr


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links
    assert not [link for link in links if not link.exists()]


def test_every_variable_and_column_is_documented():
    assert not [name for name in VARIABLES.values() if f"`{name}`" not in (ROOT / "docs/settings.md").read_text()]
    documented = dict(
        re.findall(r"^\| `(\w+)` \| `(\w+, .*)` \|$", (ROOT / "docs/analysis.md").read_text(), re.MULTILINE)
    )
    with open_run(STORED_RUN) as run:
        for view in VIEWS:
            columns = {row["column_name"] for row in run.sql(f'DESCRIBE "{view}"')}
            assert columns == {*documented[view].split(", "), "run_id", "experiment_name", "trial"}
