"""The HTML report, in headless Chromium. Skipped where that or Playwright is absent."""

import shutil
from pathlib import Path

import PIL.Image
import pytest
from scenes import DATA, LEFT, RIGHT, about_centre, picture, warped

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
MARKUP = "<img src=x onerror=alert(1)><!--<script>&amp; é.png"


@pytest.fixture
def show():
    """Open a page, which must raise no error and fetch nothing."""
    faults = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))

        def visit(name):
            page.goto(Path(name).absolute().as_uri())
            page.wait_for_function("views.every(view => view.scale)")
            return page

        yield visit
    assert not faults


def drawn(page, canvas):
    return page.evaluate(f"byId('{canvas}').toDataURL()")


def test_epipolar_lines_follow_the_pointer_and_the_wheel_zooms(run, show):
    run("match", LEFT, RIGHT, "--report", "a.html")
    page = show("a.html")
    assert page.inner_text("h1").startswith("Match:")
    assert not page.is_visible("#overlay")
    before = drawn(page, "view1")
    page.hover("#view0")
    assert drawn(page, "view1") != before
    (a, b, c), (x, y) = page.evaluate("[epipolarLine(), pointer.place]")
    assert abs(a * (x - 40) + b * y + c) < 1  # the pair is rectified
    page.mouse.wheel(0, -400)
    page.wait_for_function("views[0].scale > 2 * views[1].scale")


@pytest.mark.parametrize("command", ["match", "register"])
def test_the_overlay_swipes_and_names_stay_text(run, show, command):
    PIL.Image.fromarray(warped(picture("left") // 2, about_centre(picture("left"), 20))).save(
        MARKUP
    )
    assert run(command, LEFT, MARKUP, "--report", "a.html")[0] == 0
    page = show("a.html")
    assert page.text_content("#name1") == MARKUP
    assert page.locator("img").count() == 0
    pictures = {drawn(page, "overlay")}
    page.fill("#swipe", "0.9")
    pictures.add(drawn(page, "overlay"))
    page.uncheck("#vectors")
    assert len(pictures | {drawn(page, "overlay")}) == 3
    page.check("#blink")
    for name in (MARKUP, LEFT.name):
        page.wait_for_function("name => byId('showing').textContent === name", arg=name)


def test_no_match_is_said_in_words(run, show):
    run("match", LEFT, DATA / "page.png", "--preset=fast", "--report", "a.html")
    assert show("a.html").inner_text("h1").startswith("No match:")
