"""`gump review` as a real process, driven through headless Chromium; and its main workflow through Firefox."""

import os
import re
import shutil
import signal
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from helpers import (
    change_voxels,
    get_fold_directory,
    load_json,
    read_voxels,
    run_gump,
    start_gump,
    wait_for_exit,
    write_scan,
)
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from reviewing import LABELS, make_square, write_cases, write_labels

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FIREFOX = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
MAY_SKIP = "GUMP_TEST_BROWSER" not in os.environ
NAME = "<img src=x>"
TIMEOUT_S = 120
TO_SCREEN_JS = """async ([plane, points]) => {
    const view = (await import("./views.js")).views[plane];
    const { left, top } = view.canvas.getBoundingClientRect();
    return points.map((point) => view.toScreen(point)).map(([x, y]) => [x + left, y + top]);
}"""
CAPTION_POSITIONS_JS = """async () => {
    const context = document.createElement("canvas").getContext("2d"), heights = [];
    const makeBox = (left) => ({ label: "sacrum", corners: [left, 50, left + 30, 90], origin: "yours" });
    context.fillText = (text, x, y) => heights.push(y);
    (await import("./overlays.js")).drawBoxes(context, { toScreen: (corners) => corners }, [0, 10, 20].map(makeBox));
    return heights;
}"""
TRACKPAD_SCROLL_JS = """(canvas) => {
    for (let count = 0; count < 45; count++) canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: -2 }));
}"""
ANNOTATION_TEXTS_JS = """async () => {
    const context = document.createElement("canvas").getContext("2d"), texts = [];
    context.fillText = (text) => texts.push(text);
    (await import("./annotations.js")).drawAnnotations(context, (await import("./views.js")).views.axial);
    return texts;
}"""
# A background process inherits SIG_IGN for SIGINT.
RESTORE_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
expect.set_options(timeout=1000 * TIMEOUT_S)


@pytest.fixture
def start_server(tmp_path):
    """Yield a function that starts a server and returns its process and URL."""
    with ExitStack() as processes:

        def start_process(*options):
            process = start_gump(
                tmp_path,
                "review",
                "-i",
                tmp_path / "in",
                "-o",
                tmp_path / "out",
                "--no-browser",
                *options,
                prelude=RESTORE_SIGINT,
            )
            processes.callback(process.kill)
            return process, next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))

        yield start_process


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and MAY_SKIP:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    drivers = []
    yield lambda url: drivers.append(PageDriver(browser, url)) or drivers[-1]
    for driver in drivers:
        driver.page.context.close()
    assert [error for driver in drivers for error in driver.errors] == []


class PageDriver:
    def __init__(self, browser, url):
        self.page, self.url, self.errors = browser.new_page(viewport={"width": 1280, "height": 720}), url, []
        self.page.set_default_timeout(1000 * TIMEOUT_S)
        self.page.on("pageerror", lambda error: "gump review" in error.message or self.errors.append(error))
        self.page.on("request", lambda request: request.url.startswith(url) or self.errors.append(request.url))
        self.page.goto(url)
        self.wait_until_idle()

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def wait_until_idle(self):
        self.page.wait_for_selector("main[aria-busy=false]")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def click(self, selector):
        self[selector].click()
        self.wait_until_idle()

    def go_to_slice(self, index, plane="axial"):
        self[f"[data-plane={plane}] input"].fill(str(index))
        self.wait_until_idle()

    def move_pointer(self, point, plane="axial"):
        self.page.mouse.move(*self.page.evaluate(TO_SCREEN_JS, [plane, [point]])[0])

    def drag(self, *points, plane="axial", button="left", key=None):
        first, *others = self.page.evaluate(TO_SCREEN_JS, [plane, points])
        self.page.mouse.move(*first)
        self.page.mouse.down(button=button)
        for point in others:
            self.page.mouse.move(*point)
        if key:
            self.page.keyboard.press(key)
        self.page.mouse.up(button=button)
        self.page.mouse.move(0, 0)
        self.wait_until_idle()

    def get_mask(self, index, plane="axial"):
        response = self.page.request.get(f"{self.url}cases/0/{plane}/{index}/mask")
        return np.frombuffer(response.body(), np.uint8).reshape(-1, 64)

    def get_boxes(self, index, label):
        boxes = self.page.request.get(f"{self.url}cases/0/axial/{index}/evolution").json()["boxes"]
        return [(box["corners"], box["origin"]) for box in boxes if box["label"] == label]

    def capture_canvas(self, selector="[data-plane=axial]"):
        return self[f"{selector} > canvas"].evaluate("canvas => canvas.toDataURL()")

    def get_slice_captions(self):
        return self["footer output"].all_inner_texts()


def test_navigation_and_display_controls(start_server, open_page, tmp_path):
    for channel in (0, 1):
        write_scan(tmp_path / f"in/{NAME}_000{channel}.nii.gz", channel)
    write_cases(tmp_path / "truth", [NAME], [NAME])
    (tmp_path / "truth/out").rename(tmp_path / "out")
    driver = open_page(start_server("--labels", LABELS + "".join(f",rib {n}={n}" for n in range(4, 31)))[1])
    expect(driver["#name"]).to_have_text(NAME)
    assert driver.page.title().startswith(NAME)
    expect(driver["#warnings"]).to_have_text("Missing from the mask: rib 4, rib 5, rib 6, rib 7 and 23 more.")
    expect(driver["#state"]).to_have_text("draft")
    assert driver["aside"].evaluate("panel => panel.scrollHeight <= panel.clientHeight")
    driver["#filter"].fill("rib 2")
    assert driver["#classes label:visible"].count() == 10
    driver["#filter"].fill("")

    driver.go_to_slice(13)
    driver.press("Escape", "ArrowUp", "v")
    driver.drag((20.5, 30.5))
    assert driver.get_slice_captions() == ["axial 14", "coronal 30", "sagittal 20"]
    driver.move_pointer((5, 5), "coronal")
    driver.page.mouse.wheel(0, -100)
    expect(driver["[data-plane=coronal] output"]).to_have_text("coronal 31")
    driver.page.mouse.move(0, 0)
    images = [driver.capture_canvas()]

    def zoom_in():
        driver.move_pointer((5, 5))
        driver.page.keyboard.down("Control")
        driver.page.mouse.wheel(0, -100)
        driver.page.keyboard.up("Control")
        driver.page.mouse.move(0, 0)

    for action in (
        lambda: driver.press("c"),
        lambda: driver.press("o"),
        lambda: driver["#channel"].select_option("1"),
        lambda: driver.click("text=Bone"),
        lambda: driver.drag((5, 5), (15, 9), button="right"),
        zoom_in,
        lambda: driver.drag((5, 5), (15, 9), button="middle"),
    ):
        action()
        driver.wait_until_idle()
        images.append(driver.capture_canvas())
    assert len(set(images)) == len(images)

    driver["#level"].fill("123")
    driver.press("Enter", "ArrowDown", "o", "c")
    before = driver.capture_canvas()
    driver.page.reload()
    driver.wait_until_idle()
    assert (driver.get_slice_captions()[0], driver["#level"].input_value(), driver.capture_canvas()) == (
        "axial 13",
        "123",
        before,
    )

    driver.click("#surface .enlarge")
    driver.page.wait_for_selector("#surface[aria-busy=false]")
    before, bounds = driver.capture_canvas("#surface"), driver["#surface > canvas"].bounding_box()
    centre = bounds["x"] + bounds["width"] / 2, bounds["y"] + 0.42 * bounds["height"]
    driver.page.mouse.click(*centre)
    driver.wait_until_idle()
    index, row, column = (int(text.split()[1]) for text in driver.get_slice_captions())
    assert driver.get_mask(index)[row, column] == 1
    driver.page.mouse.down()
    driver.page.mouse.move(centre[0] + 90, centre[1])
    driver.page.mouse.up()
    assert driver.capture_canvas("#surface") != before


def test_editing_with_each_tool(start_server, open_page, tmp_path):
    reference = write_cases(tmp_path, "a", "a")["a"].T
    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels * (np.arange(24) != 14))
    process, url = start_server("--labels", LABELS)
    driver = open_page(url)
    expect(driver["#uncertain-slices [aria-current=true]"]).to_contain_text("14 sacrum: gap")
    y, x = np.argwhere(reference[14] == 1).mean(axis=0).tolist()
    driver["#radius"].fill("8")
    before = driver.capture_canvas()
    driver.drag((x - 4, y - 1), (x + 4, y - 1))
    assert (driver.get_mask(14) == 1).sum() > 0.5 * (reference[14] == 1).sum() and driver.capture_canvas() != before
    driver.press("n")
    expect(driver["#uncertain-slices [aria-current=true]"]).to_contain_text("left_hip")
    driver.press("f", "n")
    expect(driver["#uncertain-slices li"]).to_have_text([re.compile("right_hip")])

    driver.press("l", "1")
    for index in (0, 2):
        driver.go_to_slice(index)
        driver.drag(*make_square(2, 2, 10, 10))
    driver.click("#fill")
    driver.click("#apply-preview")
    assert driver.get_mask(1)[2:10, 2:10].all()
    assert driver.get_slice_captions()[0] == "axial 1"
    driver.go_to_slice(2)
    driver.press("p", "t")
    driver.drag((3.5, 3.5))
    assert driver.get_mask(2)[3, 2:7].tolist() == [0, 0, 0, 1, 1]
    driver.press("r")
    driver.drag((8, 8))
    assert driver.get_mask(1).any()
    driver.drag((8, 8))
    assert not driver.get_mask(1).any()
    driver.press("Control+z", "Control+z", "Control+y", "p", "t", "2")
    driver.go_to_slice(5, "coronal")
    driver.drag((50.5, 0.5), plane="coronal")
    assert driver.get_mask(23)[5, 50] == 2
    driver["#first"].fill("11")
    driver["#last"].fill("12")
    driver.click("#clear")
    driver.press("Enter")
    driver.go_to_slice(12)
    driver.click("#revert")
    assert [(driver.get_mask(index) == 2).any() for index in (10, 11, 12)] == [True, False, True]
    expect(driver["#state"]).to_have_text("edited, not saved")
    driver.press("Control+s")
    np.testing.assert_array_equal(
        read_voxels(tmp_path / "out/a.nii.gz").T, [driver.get_mask(index) for index in range(24)]
    )
    message, classes = driver["#message"].bounding_box(), driver["#classes"].bounding_box()
    assert message["x"] + message["width"] <= classes["x"]

    driver.press("Control+z")
    process.send_signal(signal.SIGINT)
    result = wait_for_exit(process)
    assert (result.code, "not in the mask yet" in result.text) == (0, True)
    driver.press("Control+z")
    expect(driver["#message"]).to_contain_text("has stopped")
    start_server("--port", url.split("/")[2].split(":")[1])
    driver.press("Control+z")
    expect(driver["#message"]).to_contain_text("Open the URL that the terminal shows")


def test_box_editing_and_evolution_display(start_server, open_page, trained, scan_file, tmp_path):
    # Without bone, the first slices get no box from the model.
    change_voxels(scan_file, lambda voxels: np.where((voxels > 100) & (np.arange(24) < 2), 45, voxels))
    url = start_server("-m", get_fold_directory(trained))[1]
    driver, other = open_page(url), open_page(url)
    driver.go_to_slice(14)
    images = [driver.capture_canvas()]
    for keys in (["b"], ["Shift+ArrowLeft"] * 9, ["e"]):
        driver.press(*keys)
        images.append(driver.capture_canvas())
    assert len(set(images)) == 4
    expect(driver["#step-number"]).to_have_text("Initial")
    expect(driver["#step-notice"]).to_contain_text("initial contour, not your mask")
    driver.page.get_by_role("slider", name="Evolution step").press("End")

    (first, second) = driver.page.evaluate(CAPTION_POSITIONS_JS)
    assert abs(first - second) > 12

    driver.press("e", "x", "1")
    hips = driver.get_boxes(14, "hip_left")
    x0, y0, x1, y1 = max(hips, key=lambda box: box[0][3] - box[0][1])[0]
    x, y = round((x0 + x1) / 2), round((y0 + y1) / 2)
    driver.drag((x, y), (x + 4, y + 4))
    assert driver.get_boxes(14, "hip_left") == hips and ([x, y, x + 4, y + 4], "yours") in driver.get_boxes(
        14, "sacrum"
    )
    driver.go_to_slice(0)
    driver.press("2")
    driver.drag((10, 10), (20, 24))
    driver.drag((15, 15), (17, 16))
    driver.drag((22, 25), (30, 31))
    assert driver.get_boxes(0, "hip_left") == [([12, 11, 30, 31], "yours")]
    expect(other["#unseen-notice"]).to_contain_text("Another tab")
    before = driver.capture_canvas()
    for start in ((15, 15), (40, 40)):
        driver.drag(start, (50, 50), key="Escape")
    assert (driver.get_boxes(0, "hip_left"), driver.capture_canvas()) == ([([12, 11, 30, 31], "yours")], before)
    driver.drag((15, 15))
    driver.press("Delete", "Control+s")
    boxes_file = tmp_path / "out/scan.boxes.json"
    assert load_json(boxes_file)["cases"]["scan"]["boxes"][0] == {
        "label": "hip_left",
        "slices": [0, 0],
        "box": "absent",
    }
    run_gump(trained, "predict", "-i", scan_file, "-o", tmp_path / "again", "--boxes", boxes_file)
    np.testing.assert_array_equal(
        *(read_voxels(tmp_path / f"{directory}/scan.nii.gz") for directory in ("again", "out"))
    )


def test_atlas_drafts_and_training_from_one_approved_scan(start_server, open_page, tmp_path):
    write_cases(tmp_path, "ab", "a", (48, 48, 16))
    driver = open_page(start_server("--labels", LABELS)[1])
    expect(driver["#name"]).to_have_text("b")
    expect(driver["#warnings"]).to_have_text("The mask is empty.")
    expect(driver["#atlas"]).to_be_hidden()
    driver.press(".")
    driver.click("text=Additional outputs")
    driver.click("[name=preview]")
    driver.press("Shift+A")
    expect(driver["#cases li"]).to_have_text([re.compile("draftb"), re.compile("approveda")])
    assert (tmp_path / "out/a.png").is_file()
    driver.press(".")
    driver.click("#atlas")
    expect(driver["#warnings"]).to_be_hidden()
    expect(driver["#job"]).to_contain_text("Made 1 new draft.")
    driver["#minutes"].fill("0.01")
    driver.click("#train")
    expect(driver["#progress"]).to_be_visible()
    expect(driver["#job"]).to_have_text("Training. Made 1 new draft.", timeout=600_000)
    expect(driver["[value=box]"]).to_be_enabled()


def test_page_changes_and_approves_only_what_it_shows(start_server, open_page, tmp_path):
    mask = np.zeros((24, 64, 64), np.uint8)
    mask[2:22, 10:20, 10:20], mask[2:22, 30:40, 30:40] = 1, 2
    mask[[8, 15]] = 0
    write_labels(tmp_path, "a", mask)
    driver = open_page(start_server("--labels", ",".join(f"organ {n}={n}" for n in range(1, 12)))[1])
    message, state = driver["#message"], driver["#state"]

    def double_click(locator):
        """Click twice at one position, with the response to the first click in between."""
        locator.hover()
        for click_count in (1, 2):
            driver.page.mouse.down(click_count=click_count)
            driver.page.mouse.up(click_count=click_count)
            driver.wait_until_idle()

    double_click(driver["#uncertain-slices"].get_by_text("Dismiss").first)
    assert driver["#uncertain-slices li"].count() == 3
    double_click(driver["#approve"])
    expect(state).to_have_text("approved")
    driver.press("Control+z", "Control+z")
    assert (state.inner_text(), driver["#uncertain-slices li"].count()) == ("draft", 4)

    driver.click("[data-plane=sagittal] .enlarge")
    driver.click("#approve-slice")
    expect(message).to_contain_text("the view is sagittal")
    driver.click("[data-plane=axial] .enlarge")

    driver.go_to_slice(5)
    driver.press("Escape", "ArrowLeft")
    driver["#first"].fill("-5")
    driver["#last"].fill("2")
    driver.press("ArrowUp")
    assert (driver["#last"].input_value(), driver.get_slice_captions()[0]) == ("3", "axial 4")
    driver["#last"].fill("-1")
    driver.click("#clear")
    expect(message).to_contain_text("has the axial slices 0 to 23")
    driver.click("#all-slices")
    before = driver.capture_canvas()
    driver.click("#clear")
    expect(driver["#preview-notice"]).to_contain_text("erases 1,800 voxels")
    assert driver.capture_canvas() != before
    driver.press("Escape")
    assert (driver.capture_canvas(), state.inner_text()) == (before, "draft")

    driver["#filter"].fill("organ 11")
    driver.press("Enter", "2", "o", "r")
    expect(driver["#classes label:has(:checked)"]).to_be_visible()
    driver.page.reload()
    driver.wait_until_idle()
    expect(driver["#classes label:has(:checked)"]).to_have_text("organ 2")
    driver.drag((15, 15))
    expect(message).to_have_text("No visible class is at this point.")
    driver.press("Shift+A")
    expect(message).to_contain_text("the mask was not fully shown")

    driver.move_pointer((35.5, 32.5))
    value = read_voxels(tmp_path / "in/a.nii.gz")[35, 32, 4]
    expect(driver["#readout"]).to_have_text(f"Value {value} · Voxel 35, 32, 4 · RAS -35.0, -32.0, 4.0 mm · organ 2")
    driver["[data-plane=axial] > canvas"].evaluate(TRACKPAD_SCROLL_JS)
    driver.wait_until_idle()
    assert driver.get_slice_captions()[0] == "axial 6"
    assert driver.page.evaluate(ANNOTATION_TEXTS_JS) == ["R", "L", "A", "P", "10 mm"]
    images = []
    for opacity in ("20", "80"):
        driver["#opacity"].fill(opacity)
        images.append(driver.capture_canvas())
    assert images[0] != images[1]
    expect(driver["#surface > canvas"]).to_have_attribute("aria-label", "The mask in 3D, L, R, I, S")

    change_voxels(tmp_path / "out/a.nii.gz", lambda voxels: voxels * (np.arange(24) != 20))
    driver.press("p")
    driver.drag((50, 50))
    driver.click("#approve")
    expect(message).to_contain_text("Not applied")
    double_click(driver["#show-unseen"])
    assert driver.get_slice_captions()[0] == "axial 20" and not driver.get_mask(20).any()
    driver.click("#approve")
    expect(state).to_have_text("approved")

    driver["#minutes"].fill("0")
    driver.click("#train")
    expect(message).to_contain_text("Training did not start")


def test_worklist_of_1000_cases_keeps_its_order_and_position(start_server, open_page, tmp_path):
    write_labels(tmp_path, "case0", np.ones((4, 8, 8), np.uint8))
    (tmp_path / "out/case0.nii.gz").unlink()
    for index in range(1, 1000):
        shutil.copy(tmp_path / "in/case0.nii.gz", tmp_path / f"in/case{index}.nii.gz")
    (tmp_path / "in/archive.zip").write_bytes(b"not a zip")
    driver = open_page(start_server("--labels", "organ=1")[1])
    rows, name = driver["#cases li"], driver["#name"]
    driver["#sort"].select_option("name")
    driver["#search"].fill("case500")
    driver.press("Enter")
    driver["#search"].fill("")
    driver.press("Escape", ".", ".")
    driver.press("Shift+A")
    expect(driver["#approved-count"]).to_have_text("1 of 1000 approved")
    expect(driver["#error-count"]).to_have_text("1")
    driver.press(".")
    expect(name).to_have_text("case503")
    position = rows.filter(has_text="case502").bounding_box()
    driver.page.reload()
    driver.wait_until_idle()
    assert (name.inner_text(), rows.filter(has_text="case502").bounding_box()) == ("case503", position)

    driver["#sort"].select_option("priority")
    names = driver["#cases li span:not(.state)"].all_text_contents()
    driver.click("#approve")
    expect(driver["#approved-count"]).to_contain_text("2 of")
    assert driver["#cases li span:not(.state)"].all_text_contents() == names
    driver.click("#next-case")
    expect(name).to_have_text("case504")
    driver["#state-filter"].select_option("unreadable")
    driver.click("#cases li")
    expect(driver["#message"]).to_contain_text("archive.zip")


def test_labelling_2d_image(start_server, open_page, tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(np.uint8(np.indices((48, 64)).sum(axis=0))).save(tmp_path / "in/p.png")
    driver = open_page(start_server("--labels", "cell=1")[1])
    assert driver["#views section:visible"].count() == 1
    driver.press("l")
    driver.drag(*make_square(10, 20, 30, 25))
    driver.click("#approve")
    assert np.argwhere(Image.open(tmp_path / "out/p.png"))[[0, -1]].tolist() == [[20, 10], [24, 29]]


@pytest.mark.skipif(not FIREFOX and MAY_SKIP, reason="Firefox is not on PATH")
def test_scribble_and_approval_in_firefox(start_server, tmp_path):
    from marionette_driver import Wait
    from marionette_driver.marionette import Marionette

    reference = write_cases(tmp_path, "a")["a"].T
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    offline = {"network.dns.disabled": True, "network.proxy.type": 0}  # So that Firefox's own services reach nothing.
    url = start_server("--labels", LABELS)[1]
    firefox = Marionette(
        port=port,
        bin=FIREFOX,
        headless=True,
        prefs=offline,
        gecko_log=str(tmp_path / "gecko.log"),
        startup_timeout=TIMEOUT_S,
    )
    try:
        firefox.start_session()
        firefox.set_window_rect(width=1280, height=720)
        firefox.navigate(url)

        def wait_for(selector):
            Wait(firefox, TIMEOUT_S).until(lambda _: firefox.find_elements("css selector", selector))

        def capture_canvas():
            return firefox.execute_script("return document.querySelector('[data-plane=coronal] canvas').toDataURL()")

        wait_for("main[aria-busy=false]")
        before, (y, x) = capture_canvas(), np.argwhere(reference[12] == 1).mean(axis=0).tolist()
        canvas = firefox.find_element("css selector", "[data-plane=axial] canvas")
        scale = min(canvas.rect["width"], canvas.rect["height"]) / 64
        first, last = ([round(scale * (value - 32)) for value in (x + offset, y)] for offset in (-3, 3))
        mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(*first, origin=canvas).pointer_down().pointer_move(
            *last, origin=canvas
        ).pointer_up().perform()
        wait_for("main[aria-busy=false] #state.edited")
        assert capture_canvas() != before
        firefox.find_element("id", "approve").click()
        wait_for("#cases .approved")
    finally:
        firefox.cleanup()
    saved = read_voxels(tmp_path / "out/a.nii.gz").T
    assert saved[12, int(y), int(x)] == 1 and saved[13].any()
