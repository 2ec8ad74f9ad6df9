"""Tests of the viewer's layout, input handling and export in Chromium."""

import io

import numpy as np
import PIL.Image
import pytest

import segeval
from segeval.report.colours import PREDICTION, to_rgb_array
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, make_block, save_nifti
from tests.viewer.conftest import AFFINE, SHAPE
from tests.viewer.page_scripts import BOXES, IS_SELECTED_ROW_VISIBLE, assert_panes_fit

LAPTOP, PHONE = {"width": 1366, "height": 657}, {"width": 390, "height": 844}
FIRST_ROW = "#model=m3&case=a&structure=1"
# Records the arguments of each fillText call in `paintedTexts`.
RECORD_TEXTS = """() => {
  window.paintedTexts = [];
  const fillText = CanvasRenderingContext2D.prototype.fillText;
  CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
    paintedTexts.push(text);
    fillText.call(this, text, ...rest);
  };
}"""


def wait_until_loaded(page):
    page.wait_for_function("() => rowInfo !== null && !isLoading()")


def press_key(page, key):
    page.keyboard.press(key)
    wait_until_loaded(page)


def read_pixels(png):
    """Return the RGB array of `png`, which is a path or bytes."""
    return np.asarray(
        PIL.Image.open(io.BytesIO(png) if isinstance(png, bytes) else png).convert("RGB")
    )


def find_colour(pixels, colour):
    """Return the row indices and the column indices of the `pixels` that have `colour`."""
    return np.nonzero(np.abs(pixels - to_rgb_array(colour)).max(axis=-1) < 12)


@pytest.fixture
def open_page(serve_viewer, browser):
    """Return a function that serves `models` and returns the loaded page. A script error fails the test."""
    pages, script_errors = [], []

    def load_page(models, images=None, fragment="", viewport=LAPTOP, **options):
        pages.append(page := browser.new_page(viewport=viewport, **options))
        page.on("pageerror", lambda error: script_errors.append(error))
        page.goto(serve_viewer(models, images) + fragment)
        wait_until_loaded(page)
        return page

    yield load_page
    for page in pages:
        page.close()
    assert not script_errors


@pytest.mark.parametrize(("model_count", "min_side"), [(1, 250), (2, 220), (3, 150)])
def test_panes_and_legend_fit_laptop_then_phone(three_models, open_page, model_count, min_side):
    page = open_page(dict(list(three_models.items())[:model_count]))
    boxes = page.evaluate(BOXES)
    assert len(boxes["canvas"]) == 3 * model_count
    assert_panes_fit(boxes, min_side)
    assert boxes["#legend"][0][3] <= LAPTOP["height"]
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => panes.every(({canvas}) => canvas.width === canvas.clientWidth)")
    assert_panes_fit(page.evaluate(BOXES), 110)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_orientation_letter_is_readable_on_bright_scan(three_models, open_page, tmp_path):
    page = open_page(
        three_models, tmp_path / "scans", FIRST_ROW + "&layer=scan&window=0,100&width=6"
    )
    pixels = read_pixels(page.locator("canvas").first.screenshot())
    middle = len(pixels) // 2
    letter_region = pixels[middle - 15 : middle + 15, 1:20].max(axis=-1)
    assert np.median(letter_region) == 215  # the brightest grey of a scan
    assert (letter_region < 60).any(axis=1).sum() >= 10  # rows with a dark outline


def test_zoom_keeps_point_under_pointer(three_models, open_page):
    page = open_page(
        {"m3": three_models["m3"]}, fragment=FIRST_ROW + "&at=12,12,20&centre=14,14,20&width=40"
    )
    canvas = page.locator("canvas").first

    def locate_prediction():
        """Return the left, top and right of the prediction's contour in the axial pane."""
        rows, columns = find_colour(read_pixels(canvas.screenshot()), PREDICTION)
        return np.array([columns.min(), rows.min(), columns.max()])

    before = locate_prediction()
    canvas.hover(position={"x": int(before[0]), "y": int(before[1])})
    page.keyboard.down("Control")
    for _ in range(3):
        page.mouse.wheel(0, -100)
    page.wait_for_function("() => view.width < 22")  # 40 / 1.25³ is 20.5
    wait_until_loaded(page)
    after = locate_prediction()
    assert after[:2] == pytest.approx(before[:2], abs=3)
    assert after[2] - after[0] > 1.8 * (before[2] - before[0])


def test_keyboard_zoom_keeps_crosshair_position(three_models, open_page):
    page = open_page(three_models, fragment=FIRST_ROW + "&at=10,10,10&centre=20,15,5&width=50")
    press_key(page, "+")
    assert page.evaluate("[view.width, ...view.centre]") == pytest.approx([40, 18, 14, 6])


def test_wheel_scrolls_in_proportion_to_delta(three_models, open_page):
    page = open_page({"m3": three_models["m3"]})
    # Each gesture has its deltas, their unit (0 for pixels, 1 for lines) and its slice count.
    gestures = [
        ([2] * 20, 0, 0),
        ([2] * 100, 0, 4),
        ([-2] * 100, 0, -4),
        ([100] * 3, 0, 3),
        ([120] * 6, 0, 6),
        ([240], 0, 2),
        ([3] * 2, 1, 2),
        ([4], 0, 1),
    ]
    for deltas, delta_mode, expected in gestures:
        slice_count = page.evaluate(
            """([deltas, deltaMode]) => {
              view.at[2] = 20;
              renderRow();  // new panes start a new gesture
              const events = deltas.map((deltaY) => new WheelEvent("wheel", {deltaY, deltaMode}));
              events.forEach((event) => panes[0].canvas.dispatchEvent(event));
              return 20 - view.at[2];
            }""",
            [deltas, delta_mode],
        )
        assert slice_count == expected, deltas


def test_list_follows_selection_and_keeps_focus(study, open_page):
    labels = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
    page = open_page({"m": study.add(labels, labels, "Patient_1234567890123").run()})
    page.locator("#rows tbody tr").first.focus()
    press_key(page, "Enter")
    for _ in range(30):
        page.keyboard.press("j")
    wait_until_loaded(page)
    assert page.inner_text("#title").startswith("Label 31 ")
    assert page.evaluate("document.activeElement.className") == "chosen"
    assert page.evaluate(IS_SELECTED_ROW_VISIBLE)
    page.reload()
    wait_until_loaded(page)
    assert page.evaluate(IS_SELECTED_ROW_VISIBLE)
    page.locator("#rows tbody tr").first.click()
    page.wait_for_selector("#title:has-text('Label 1 ')")
    page.go_back()
    page.wait_for_selector("#title:has-text('Label 31 ')")
    assert page.evaluate(IS_SELECTED_ROW_VISIBLE)
    line_count = page.evaluate(
        """() => {
          const range = new Range();
          range.selectNodeContents(document.querySelector(".chosen td"));
          return new Set([...range.getClientRects()].map((box) => Math.round(box.bottom / 10))).size;
        }"""
    )
    assert line_count == 1 and "× limit" in page.inner_text("#severity")


def test_curved_lesion_is_named_and_marked(study, open_page):
    ring = make_block(np.s_[1:10, 1:10, 5]) - make_block(np.s_[2:9, 2:9, 5])  # 32 voxels
    page = open_page({"m": study.add(EMPTY, ring).run(metrics=["lesion_f1"])})
    page.click("#tabs [value=lesions]")
    page.click("#lesions tbody tr")
    for _ in ("selected", "reloaded"):
        wait_until_loaded(page)
        assert page.inner_text("#piece") == "Reference lesion 1: 0.032 ml, missed"
        assert ring[tuple(page.evaluate("view.at"))]
        assert page.locator("#lesions .chosen").count() == 1
        page.reload()
    wait_until_loaded(page)

    def count_marker_pixels():
        """Count the white pixels in the band that is 4 pixels above the lesion in the first pane."""
        pixels = read_pixels(page.locator("canvas").first.screenshot())
        (height, width), pixels_per_mm = pixels.shape[:2], min(pixels.shape[:2]) / 32
        row = round(height / 2 - 4.5 * pixels_per_mm - 4)
        return (pixels[row - 2 : row + 2, width // 2 + 6 : width // 2 + 36, 0] > 150).sum()

    assert count_marker_pixels() >= 10
    press_key(page, "ArrowUp")
    assert count_marker_pixels() == 0


def test_changed_input_keeps_other_models_and_clears_old_values(three_models, open_page, tmp_path):
    save_nifti(tmp_path / "m3/a.nii.gz", np.zeros(SHAPE, np.uint8), AFFINE)
    save_nifti(tmp_path / "refs/b.nii.gz", np.zeros(SHAPE, np.uint8), AFFINE)
    page = open_page(three_models, fragment=FIRST_ROW + "&layer=distances")
    assert page.locator("canvas:not([data-slice=''])").count() == 6
    assert "a.nii.gz has changed since the run" in page.inner_text(".panel:last-child")
    assert page.inner_text("#piece").startswith("m1, piece")
    page.locator("#rows tbody tr", has=page.get_by_role("cell", name="b", exact=True)).first.click()
    page.wait_for_selector("#title:has-text('in b')")
    assert page.inner_text("#panels").count("b.nii.gz has changed since the run") == 3
    assert not (page.inner_text("#footer") + page.inner_text("#piece")).strip()
    assert page.is_disabled("#save")


def test_saved_png_waits_for_slices_and_has_every_model(three_models, open_page, tmp_path):
    save_nifti(tmp_path / "m1/a.nii.gz", np.zeros(SHAPE, np.uint8), AFFINE)
    page = open_page(three_models, tmp_path / "scans", "#model=m3&case=b&structure=1")
    page.evaluate(RECORD_TEXTS)
    with page.expect_download() as download:
        page.evaluate(
            """() => {
              loadRow({model: "m3", case: "a", structure: "1"});
              document.getElementById("save").click();
            }"""
        )
    pixels = read_pixels(download.value.path())
    rows, _ = find_colour(pixels, PREDICTION)
    # The contours of two models and the legend's swatch are three separate ranges of rows.
    assert 1 + (np.diff(np.unique(rows)) > 30).sum() == 3
    # 1000 HU in the bone window, of level 400 and width 1800.
    assert (pixels == int(215 * (600 / 1800 + 0.5))).all(axis=-1).mean() > 0.2
    text = " ".join(page.evaluate("paintedTexts"))
    for expected in (
        "Label 1 in a",
        page.inner_text("#piece"),
        "m1: ok, dice 0.900",
        "has changed",
    ):
        assert expected in text


def test_manual_window_persists_until_reset(three_models, open_page, tmp_path):
    page = open_page({"m3": three_models["m3"]}, tmp_path / "scans", FIRST_ROW)
    assert "level 400, width 1800" in page.inner_text("#where") and page.is_hidden("#reset-window")
    press_key(page, "]")
    page.fill("#rows [name=search]", "case a label 2")
    page.click("#rows tbody tr")
    wait_until_loaded(page)
    assert page.inner_text("#title") == "Label 2 in a"
    assert "level 490, width 1800" in page.inner_text("#where")
    page.click("#reset-window")
    assert "level 400, width 1800" in page.inner_text("#where")


def test_scan_layer_without_scan_shows_masks(three_models, open_page, tmp_path):
    models = {"m3": three_models["m3"]}
    assert not open_page(models).locator("#layer [value=scan]").count()
    page = open_page(models, tmp_path / "scans", "#model=m3&case=b&structure=1&layer=scan")
    assert page.inner_text("#note").startswith("No scan.")
    assert find_colour(read_pixels(page.locator("canvas").first.screenshot()), PREDICTION)[0].size


def test_drop_down_list_keeps_focus_and_shortcuts(study, open_page):
    page = open_page({"m": study.add(CUBE_SHIFTED_X, CUBE).run()})
    page.focus("#layer")
    press_key(page, "ArrowDown")
    press_key(page, "n")
    assert page.evaluate("[document.activeElement.id, view.layer, view.piece]") == [
        "layer",
        "types",
        1,
    ]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_theme_follows_system_and_hover_differs_from_selection(study, open_page, scheme):
    study.add(CUBE_SHIFTED_X, CUBE).add(CUBE, CUBE, "b")
    page = open_page({"m": segeval.run(*study.directories)}, color_scheme=scheme)
    page.hover("#rows tbody tr:not(.chosen)")
    selected, hovered, surface = (
        page.locator(selector).first.evaluate(
            "(element) => getComputedStyle(element).backgroundColor"
        )
        for selector in (".chosen td", "#rows tbody tr:hover td", "#viewer")
    )
    assert len({selected, hovered, surface}) == 3
    brightness = np.median(read_pixels(page.locator("#lists").screenshot()))
    assert (brightness < 128) == (scheme == "dark")
