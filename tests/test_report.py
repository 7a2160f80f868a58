"""The HTML report, in headless Chromium. Skipped where that or Playwright is absent."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from scenes import DATA, LEFT, RIGHT, about_centre, picture, warped

from tiepoint import Camera
from tiepoint.core.transforms import homogeneous

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
LENS = Camera(995, 995, 370, 250, (-0.4,))
MARKUP = "<img src=x onerror=alert(1)><!--<script>&amp; é.png"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def report(run, browser):
    """Run a command and open its report, which must raise no error and fetch nothing."""
    faults = []

    def visit(*command, status=0, **window):
        assert run(*command, "--report", "a.html")[0] == status
        page = browser.new_page(**window)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
        page.goto(Path("a.html").absolute().as_uri())
        page.wait_for_function("() => data.layers.every(layer => layer.image.complete)")
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert not faults


def drawn(page, canvas):
    return page.evaluate(f"redraw(), byId('{canvas}').toDataURL()")


def mismatch(page):
    """The mean difference in grey levels between the middles of A and of the overlay."""
    return page.evaluate("""async () => {
        await data.overlay.image.decode();
        const pen = new OffscreenCanvas(400, 300).getContext("2d");
        const [a, b] = [data.layers[0], data.overlay].map(({ image }) => {
            pen.drawImage(image, -50, -50);
            return pen.getImageData(0, 0, 400, 300).data;
        });
        return a.reduce((sum, value, i) => sum + Math.abs(value - b[i]), 0) / a.length;
    }""")


def turned(name="b.png"):
    PIL.Image.fromarray(warped(picture("left") // 2, about_centre(picture("left"), 20))).save(name)
    return name


def middle(page, selector):
    page.locator(selector).scroll_into_view_if_needed()
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_mouse_and_keyboard(report):
    page = report("match", LEFT, RIGHT, viewport={"width": 1000, "height": 450})
    assert page.inner_text("h1").startswith("Match:")
    assert not page.is_visible("#overlay")
    before = drawn(page, "view1")
    page.hover("#view0")
    assert drawn(page, "view1") != before
    [(_, y0, _, y1)], (_, y) = page.evaluate("[epipolarCurve(pointer), pointer.place]")
    assert abs((y0 + y1) / 2 - y) < 1  # the pair is rectified

    page.mouse.wheel(0, -400)
    page.wait_for_function("() => scrollY === 0")
    assert page.evaluate("pair[0].zoom") == 1
    page.hover("#view0")
    page.keyboard.down("Control")
    page.mouse.wheel(0, -400)
    page.keyboard.up("Control")
    page.wait_for_function("() => pair[0].zoom > 1.3")

    page.focus("#view1")
    for key in ("-", "-", "+", "+", "ArrowRight"):  # zooming out stops at the whole image
        page.keyboard.press(key)
    zoom, (x, _), (left, _, width, _) = state = page.evaluate(
        view := "[pair[1].zoom, pair[1].centre, pair[1].box]"
    )
    assert zoom == 2.25
    assert x > left + width / 2 + 10
    page.set_viewport_size({"width": 800, "height": 600})
    page.wait_for_function("() => byId('view1').width < 400")
    assert page.evaluate(view) == state
    page.press("#next", "Enter")
    assert " matches " in page.inner_text("#picked")


def test_a_phone_shows_every_control_and_pinches(report):
    page = report("match", LEFT, turned(), viewport={"width": 300, "height": 600}, has_touch=True)
    edges = (
        "[...document.querySelectorAll('label, button')].map(e => e.getBoundingClientRect().right)"
    )
    assert max(*page.evaluate(edges), page.evaluate("document.body.scrollWidth")) <= 300
    x, y = middle(page, "#view0")
    touch = page.context.new_cdp_session(page)
    for kind, gap in (("touchStart", 20), ("touchMove", 40), ("touchMove", 60)):
        fingers = [{"x": x - gap, "y": y, "id": 0}, {"x": x + gap, "y": y, "id": 1}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    page.wait_for_function("() => Math.abs(pair[0].zoom - 3) < 0.2")


@pytest.mark.parametrize(("command", "role"), [("match", "B"), ("register", "moving")])
def test_the_overlay_swipes_and_names_stay_text(report, command, role):
    page = report(command, LEFT, turned(MARKUP), "--band0=2")
    first, second = page.locator("#pair figcaption").all_text_contents()
    assert (first.partition(": ")[2], second) == (f"{LEFT.name}, band 2", f"{role}: {MARKUP}")
    assert page.locator("img[onerror]").count() == 0

    pictures = {drawn(page, "overlay")}
    x, y = middle(page, "#swipe")
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 200, y)
    page.mouse.up()
    assert middle(page, "#swipe")[0] == pytest.approx(x + 200, abs=1)
    pictures.add(drawn(page, "overlay"))
    page.press("#swipe", "Home")
    pictures.add(drawn(page, "overlay"))

    length, gain = float(page.inner_text("#bar").split()[0]), float(page.inner_text("#gain"))
    expected = length * gain * page.evaluate("views[2].scale")
    assert page.locator("#bar i").bounding_box()["width"] == pytest.approx(expected, abs=0.1)
    page.uncheck("#vectors")
    assert len(pictures | {drawn(page, "overlay")}) == 4
    page.check("#blink")
    for caption in (first, second):
        page.wait_for_function("text => views[2].caption.textContent === text", arg=caption)


def test_a_registration_hatches_what_has_no_tie_points(report):
    image = picture("left").copy()
    image[:, 500:] = np.resize(picture("astronaut"), image.shape)[:, 500:]
    PIL.Image.fromarray(image).save("b.png")
    page = report("register", LEFT, "b.png")
    assert "hatched" in page.inner_text("#expected")
    halves = """() => {
        redraw();
        const { width, height } = byId("overlay"), pen = byId("overlay").getContext("2d");
        return [0.3, 0.72].map(x => pen.getImageData(x * width, height / 2, 30, 30).data.join());
    }"""
    hatched = page.evaluate(halves)
    page.uncheck("#hatching")
    assert [a == b for a, b in zip(hatched, page.evaluate(halves), strict=True)] == [True, False]
    page.hover("#overlay", position={"x": 400, "y": 250})
    assert page.inner_text("#expected").startswith("Expected miss here: 0")


def test_a_dense_match_shows_its_warp_certainty_and_depth(report):
    page = report("match", LEFT, RIGHT, "--dense")
    assert mismatch(page) < 12
    captions = page.locator("#maps figcaption").all_text_contents()
    assert [caption.split()[0] for caption in captions] == ["Certainty", "Depth"]
    page.wait_for_function("() => byId('map1').width > 300 && data.maps[1].image.complete")
    assert drawn(page, "map0") != drawn(page, "map1")


def through_a_lens(images):
    """The arguments of `match` for these pictures, as LENS would show them."""
    height, width = images[0].shape[:2]
    grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height))).reshape(-1, 2)
    ideal = LENS.undistort(grid).astype(np.float32).reshape(height, width, 2)
    for name, image in zip(("a.png", "b.png"), images, strict=True):
        PIL.Image.fromarray(cv2.remap(image, ideal, None, cv2.INTER_CUBIC)).save(name)
    lens = "995,995,370,250,-0.4"
    return "match", "a.png", "b.png", "--camera0", lens, "--camera1", lens, "--model"


def test_epipolar_lines_bend_with_the_lens(report):
    page = report(*through_a_lens([picture("left"), picture("right")]), "fundamental")
    place, F = np.array([[60.0, 30]]), np.array(page.evaluate("data.F"))
    curve = page.evaluate("place => epipolarCurve({ side: 0, place })", place[0].tolist())
    curve = np.reshape(curve, (-1, 2))
    line = homogeneous(LENS.undistort(place))[0] @ F.T
    assert np.abs(homogeneous(LENS.undistort(curve)) @ line).max() < 0.1 * np.hypot(*line[:2])
    assert np.ptp(curve[:, 1]) > 8  # though the pair is rectified


def test_the_overlay_and_residuals_follow_the_lens(report):
    image = picture("left")
    moved = warped(image, np.array([[1.0, 0, 120], [0, 1, 40], [0, 0, 1]]))
    page = report(*through_a_lens([image, moved]), "homography")
    assert np.median(np.hypot(*np.transpose(page.evaluate("data.residuals")))) < 0.2
    assert mismatch(page) < 3


@pytest.mark.parametrize("command", ["match", "register"])
def test_no_match_shows_both_images_and_the_reason(report, command):
    page = report(command, LEFT, DATA / "page.png", "--preset=fast", status=1)
    assert page.inner_text("h1").startswith("No match:")
    assert [page.is_visible(name) for name in ("#view0", "#view1", "#overlay")] == [1, 1, 0]
