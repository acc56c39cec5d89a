"""The page, as Chromium shows it."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from redline.lab.report.page import render_page
from tests.lab.compare.made_up import record

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    found = list(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    if not found:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found[0], args=_QUIET)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and checks that it fetched nothing and logged nothing."""
    # Without the page's own policy, so that escaping is tested alone.
    page = browser.new_page(bypass_csp=True, offline=True)
    page.set_default_timeout(120_000)
    path, requests, messages = tmp_path / "report.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))

    def show(report):
        path.write_text(render_page(report), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert (requests, messages) == ([path.as_uri()], [])


def centres(page, selector):
    script = """marks => marks.map(mark => mark.getBoundingClientRect())
        .map(box => [box.x + box.width / 2, box.y + box.height / 2])"""
    return page.eval_on_selector_all(selector, script)


def test_the_page_draws_what_was_measured(show, tuning_report):
    page = show(tuning_report)
    assert page.inner_text(".finding").startswith("b against a: better in Output throughput, Mean")
    a, b = (centres(page, f"#throughput .chart .sweep{index} .mark") for index in (0, 1))
    assert len(a) == len(b) == 3
    assert a[0][0] > a[1][0] > a[2][0] and a[0][1] > a[1][1] > a[2][1]  # slower each, more in all
    assert all(fast[0] > slow[0] and fast[1] < slow[1] for slow, fast in zip(a, b, strict=True))
    assert page.locator("#throughput .doubtful title").text_content().startswith("b, 64 users")

    assert page.locator("#latency .chart").count() == 4
    medians, tails = (centres(page, f"#latency .sweep0.{name} .mark") for name in ("median", "p99"))
    assert [tail[1] < median[1] for median, tail in zip(medians, tails, strict=True)] == [True] * 12

    row = page.locator("#comparisons tr", has_text="Output throughput").first
    assert row.locator(".verdict").inner_text() == "better"
    band, bar = (row.locator(name).first.bounding_box() for name in ("rect", "line.line"))
    assert bar["x"] > band["x"] + band["width"]
    assert page.locator("#comparisons td", has_text="chunked_prefill_size").is_visible()
    port = page.locator("#comparisons td", has_text="setting: port")
    assert not port.is_visible()
    page.click("summary")
    assert port.is_visible()
    assert "b at 64 users (4 of 12 runs). 32 waited." in page.inner_text("#warnings")

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_each_model_and_workload_has_its_charts_and_a_run_its_timeline(show, report_of):
    def sweep(**fields):
        return [record(users=n, output_timeline=[n, 3 * n, 2 * n, 0], **fields) for n in (1, 8)]

    one = {"a": sweep(model="x"), "b": sweep(model="x", tag="b")}
    page = show(report_of(**one, c=sweep(model="y"), d=sweep(model="x", lengths=(4096, 64))))
    assert page.locator("#throughput .subject").all_inner_texts() == [
        "x; random, 256 in / 128 out",
        "y; random, 256 in / 128 out",
        "x; random, 4,096 in / 64 out",
    ]
    charts = page.locator("#throughput .chart").all()
    assert [chart.locator("polyline").count() for chart in charts] == [2, 1, 1]
    assert page.locator(".timelines .chart").count() == 8
    start, peak, end = centres(page, ".timelines .sweep0 .mark")[:3]
    assert peak[1] < end[1] < start[1]


def test_text_from_a_server_stays_text(show, hostile_report, active_text):
    page = show(hostile_report)
    assert page.title() == active_text
    assert page.locator("script, img, [onerror]").count() == 0
    for place in ("h1", ".legend", "#throughput .chart", "#comparisons", "#runs", "#warnings pre"):
        assert active_text in page.text_content(place)
