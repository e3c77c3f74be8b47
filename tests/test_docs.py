import contextlib
import functools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from otel_rollout._base.settings import VARIABLES
from otel_rollout.analysis._column_meanings import meaning_of
from otel_rollout.analysis._database import columns_of_views
from tests.asking.conftest import completion, reader  # noqa: F401
from tests.support import saved_training
from tests.support.manual import PAGES, is_shown_by, sessions
from tests.support.workspace import ROOT, Workspace, notices

FIXTURES = ROOT / "tests/fixtures"
STORED_RUN = FIXTURES / "format-1"
EXAMPLES = {
    f"{name} {number}": source
    for name, page in PAGES.items()
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
}
SESSIONS = {f"{name} {number}": each for name, page in PAGES.items() for number, each in enumerate(sessions(page))}

# The run named `hung` is still going while a page's commands look at it.
HUNG = """
    @rollout_trace_op(kind="tool", name="run_tests")
    def run_tests(command):
        print("in the tool")
        time.sleep(600)

    with training_step(12), phase("gen"), rollout_trace_attr(sample_index=33, rollout_n=2):
        run_tests("pytest -x")
"""


def says_verified(request):
    has_it = "verified" in request["messages"][-1]["content"]
    return completion(json.dumps({"answer": has_it, "quote": "verified" if has_it else ""}))


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    """Gives the directory that holds the run of a name. Each is made once, and tests work on copies."""

    @functools.cache
    def directory_of(name):
        if (FIXTURES / name).is_dir():
            return FIXTURES / name
        with contextlib.closing(Workspace(tmp_path_factory.mktemp("frozen"))) as work:
            if name == "demo":
                work.cli("demo", "--exporter", "none", OTEL_ROLLOUT_RUN_ID=name)
                work.settle()
            else:
                saved = list(FIXTURES.rglob(f"{name}.json.gz"))
                assert len(saved) == 1, f"tests/fixtures has no folder {name}, and no single {name}.json.gz"
                saved_training.replay(saved_training.load(saved[0]), work.traces, name)
        # Its index and findings are worked out here, once for all the pages.
        work.cli("findings")
        return work.traces

    return directory_of


@pytest.mark.parametrize("name", SESSIONS)
@pytest.mark.slow
def test_commands_print_what_the_page_shows(work, frozen, reader, name):  # noqa: F811
    for run in SESSIONS[name].runs:
        if run == "hung":
            work.spawn(HUNG, OTEL_ROLLOUT_DIR=work.traces, OTEL_ROLLOUT_RUN_ID=run)
            work.shipper_pid()
        else:
            shutil.copytree(frozen(run), work.traces, dirs_exist_ok=True)
    reader.script, work.env["READER_URL"] = says_verified, reader.url
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command, shown, files in SESSIONS[name].steps:
        for file, text in files.items():
            (work.path / file).parent.mkdir(parents=True, exist_ok=True)
            (work.path / file).write_text(text)
        printed = work.call("bash", "-c", f"exec 2>&1\n{command}", PATH=path, PYTHONUNBUFFERED=1).stdout
        assert is_shown_by(shown, printed), f"$ {command}\n{printed}"


def test_a_page_that_shows_other_output_is_noticed():
    (session,) = sessions("<!-- run: none -->\n```console\n$ one \\\n  two\nreward 0.5\n...\nend\n$ three\n```\n")
    (command, shown, _), (_, nothing, _) = session.steps
    assert (session.runs, command) == ([], "one \\\n  two")
    printed = ["reward   0.5\nend\n", "reward 0.5\nmore\nend\n", "reward 0.6\nend\n", "reward 0.5\nend\nmore\n"]
    assert [is_shown_by(shown, each) for each in printed] == [True, True, False, False]
    assert not is_shown_by(nothing, "a warning\n")


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(work, name):
    if "open_run" in EXAMPLES[name]:
        shutil.copytree(STORED_RUN, work.traces)
    assert "Traceback" not in work.call(sys.executable, "-c", EXAMPLES[name], OTEL_ROLLOUT_DIR=work.traces).stderr


def test_the_example_integration_traces_its_framework(work):
    (page,) = [page for page in PAGES.values() if 'title="tinyrl' in page]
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


def test_each_sql_example_returns_rows(work, frozen):
    queries = [query for page in PAGES.values() for query in re.findall(r"```sql\n(.*?)```", page, re.DOTALL)]
    shutil.copytree(frozen("demo"), work.traces)
    assert queries
    for query in queries:
        rows = work.sql(query)
        assert rows, query
        assert None not in rows[0], query


def test_links_lead_somewhere():
    links = [
        (ROOT / name).parent / link
        for name, page in PAGES.items()
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page)
    ]
    assert links
    assert not [link for link in links if not link.exists()]


def test_every_variable_and_column_is_documented():
    assert not [name for name in VARIABLES.values() if f"`{name}`" not in PAGES["docs/reference/settings.md"]]
    for view, columns in columns_of_views().items():
        assert all(meaning_of(view, column) for column in columns)
