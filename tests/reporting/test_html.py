"""The HTML page, in a real browser. The adoption walk opens the page of a real race."""

import browser

from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.reporting import html, lanes


def test_text_stays_text_and_the_filter_works(hostile_results, tmp_path):
    write_atomically(tmp_path / "report.html", html.render(hostile_results))
    with browser.opened(tmp_path / "report.html") as page:
        assert page.title() == "gpucheck: 1 error"
        assert [page.locator(selector).count() for selector in ("img", "script", "a", ".step")] == [
            0,
            1,
            0,
            2,
        ]
        for section in ("#findings", "#not-checked", "#silenced", "#unused"):
            assert "</pre></script><img src=x" in page.inner_text(section)
        page.fill("#filter", "OWN-SMELL")
        assert page.locator(".finding:visible .rule").all_inner_texts() == ["warning: own-smell"]
        page.fill("#filter", "no such thing")
        assert page.is_visible("#no-match")
        page.fill("#filter", "")
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_layout_follows_the_timeline():
    steps = [(2, "record", None), (0, "wait", 0), (2, "operator", None), (0, "operator", None)]
    timeline = {
        "lanes": ["the default stream", "unused", "stream 2"],
        "steps": [
            {"lane": n, "kind": kind, "label": kind, "where": "", "after": after} for n, kind, after in steps
        ],
        "earlier": 2,
        "later": 3,
    }
    drawn = lanes.lay_out(timeline)
    (left, _), (right, name) = drawn.lanes
    record, wait, earlier, later = drawn.boxes
    assert name == "stream 2" and [box.x for box in drawn.boxes] == [right, left, right, left]
    assert record.y < wait.y < earlier.y < later.y
    start, end = right - lanes.BOX_WIDTH // 2, left + lanes.BOX_WIDTH // 2
    for edge, source, target in ((drawn.edges[0], record, wait), (drawn.missing, earlier, later)):
        assert edge.path.startswith(f"M{start},{source.y} ") and edge.path.endswith(f"V{target.y} H{end}")
        assert end < edge.x < start
