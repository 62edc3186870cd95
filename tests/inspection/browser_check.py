"""`make check-browser`: the report in Chromium, which is found on PATH or named by $CHROMIUM."""

import os
import shutil

import pytest
from marked_up import COLUMN, MARKUP, MEMBER, SPELLED, marked_up
from playwright.sync_api import sync_playwright

import tokenloom as tl

QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{each}" for each in QUIET)]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    return (folder / "report.html").as_uri(), tl.report(marked_up(folder), folder / "report.html")


def test_nothing_runs_or_loads_and_markup_is_shown(browser, report):
    page, events = browser.new_page(offline=True), []
    for kind in ("console", "dialog", "pageerror"):  # the console tells of whatever the page's policy blocked
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: events.append(request.url))
    page.goto(report[0])
    assert events == [report[0]] and page.title() == "<s>kept: dataset report"
    assert page.locator("script, img, i, u, s, em").count() == 0
    assert all(text in page.inner_text("body") for text in (MARKUP + SPELLED, COLUMN, MEMBER))


@pytest.mark.parametrize("width", [320, 390, 1280])
def test_it_fits_the_screen_and_bars_are_to_scale(browser, report, width):
    page = browser.new_page(viewport={"width": width, "height": 800}, is_mobile=width < 500, offline=True)
    page.goto(report[0])
    last = page.locator("#column-1 .high article").last
    assert "w" * 800 not in last.inner_text()
    last.locator("summary").click()
    assert "w" * 800 in last.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    bars = [bar.bounding_box()["width"] for bar in page.locator("#column-1 .bar").all()]
    tokens = [row["tokens"] for row in report[1]["columns"][0]["rows"]]
    assert max(bars) > width / 4 and bars == pytest.approx([max(bars) * each / max(tokens) for each in tokens], abs=1)
