import os

from tests.slow.conftest import browser_page
from tests.support import sample_run

POINT = """([id, value]) => {
    const node = document.getElementById(id), box = node.getBoundingClientRect();
    const [x, y] = echarts.getInstanceByDom(node).convertToPixel({gridIndex: 0}, value);
    return [box.left + x, box.top + y];
}"""


def test_the_report_works_offline_and_keeps_text_as_text(work):
    os.environ.update(work.env)
    sample_run.record(work.traces)
    path = work.json("report", "-o", "out.html")["path"]
    problems, requests = [], []
    with browser_page() as page:
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{path}")

        def click(chart, *value):
            page.locator(f"#{chart}").scroll_into_view_if_needed()
            x, y = page.evaluate(POINT, [chart, value])
            page.mouse.move(x, y), page.wait_for_timeout(100), page.mouse.click(x, y)
            return page.inner_text("#group-note"), page.locator(".message").first.inner_text().split()[-1]

        assert "<img src=x onerror=" in page.inner_text("#transcripts")
        assert click("reward", 0, 0.9) == ("Step 1, 4 rollouts.", "3")
        assert click("phases", 1, 0.5) == ("Step 2, 4 rollouts.", "3")
        assert click("swimlane", 2, 15)[1] in ("1", "2")
        for sender in range(14):
            click("swimlane", 0.75, sender)  # one of these shows a tooltip with the hostile tool's name
        assert click("heat", 0, 1) == ("Step 1, 4 rollouts.", "0")
        assert (page.title(), page.locator("img").count()) == ("Run sample", 0)
    assert (problems, requests) == ([], [f"file://{path}"])
