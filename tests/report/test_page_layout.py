"""Tests of the reports' search, table widths, themes and print layout, in a browser."""

import io

import numpy as np
import PIL.Image
import pypdf
import pytest

import segeval
from tests.report.pages import read_column
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, SAMPLES, make_results

VERTEBRAE = [f"vertebrae_{name}" for name in ("L1", "L2", "T1", "T2", "T11", "T12")]
RIBS = [f"rib_left_{number}" for number in (1, 2, 3, 4, 10, 11)]


@pytest.mark.usefixtures("blank_charts")
def test_search_terms_match_within_one_cell(study, open_report):
    results = study.add(CUBE, CUBE, "ct_07").run(structures=dict.fromkeys(VERTEBRAE + RIBS, 1))
    page = open_report(segeval.write_report(results, out="r.html", pictures=0))
    thoracic = ["vertebrae_T1", "vertebrae_T11", "vertebrae_T12"]
    for query, expected in {
        "vertebrae_T1": thoracic,
        "t1": thoracic,
        "vertebrae t1": thoracic,
        "vertebrae_L11": [],
        "left 1": ["rib_left_1"],
        "left_1": ["rib_left_1", "rib_left_10", "rib_left_11"],
        "rib.*[(": [],
    }.items():
        page.fill("#rows [name=search]", query)
        assert read_column(page, "structure") == expected
        page.fill(".overview input", query)
        assert page.locator("#headline a:visible").all_inner_texts() == expected
    page.fill("#rows [name=search]", "ct_7 L2")
    assert read_column(page, "structure") == ["vertebrae_L2"]


@pytest.mark.usefixtures("blank_charts")
def test_columns_fit_laptop_and_are_reachable_on_phone(open_report):
    results = segeval.run(SAMPLES / "model_a", SAMPLES / "references")
    page = open_report(segeval.write_report(results, out="r.html", pictures=0))
    for selector in (".overview", "#rows"):
        hint = page.locator(f"{selector} .scroll-hint")
        assert "more columns" in hint.filter(has_text="more").inner_text()
        for _ in range(page.locator(f"{selector} th").count()):
            if "more" in hint.inner_text():
                hint.click()
                page.evaluate("new Promise(requestAnimationFrame)")
        last_heading = page.locator(f"{selector} th").last.bounding_box()
        assert last_heading["x"] + last_heading["width"] <= 390
    for width in (1280, 1366, 1920):
        page.set_viewport_size({"width": width, "height": 700})
        overflows = page.locator(".scroll").evaluate_all(
            "containers => containers.map(container => container.scrollWidth - container.clientWidth)"
        )
        assert not any(overflows)


def test_charts_are_dark_only_on_dark_screen(study, open_report):
    results = study.add(CUBE_SHIFTED_X, CUBE).run(metrics=["dice"])
    page = open_report(segeval.write_report(results, out="r.html", pictures=0))
    for media, color_scheme, expects_dark in [
        ("screen", "light", False),
        ("screen", "dark", True),
        ("print", "dark", False),
    ]:
        page.emulate_media(media=media, color_scheme=color_scheme)
        for selector in ("#verdict", ".charts img"):
            screenshot = PIL.Image.open(io.BytesIO(page.locator(selector).first.screenshot()))
            greys = np.asarray(screenshot.convert("L"))
            assert (np.median(greys) < 60) == expects_dark and np.ptp(greys) > 150
    # Firefox draws a white scrollbar on the dark page unless the colours are explicit.
    assert (
        page.locator(".scroll.tall").evaluate("e => getComputedStyle(e).scrollbarColor") != "auto"
    )


@pytest.mark.usefixtures("blank_charts")
def test_printed_rows_have_headings_on_every_page(open_report):
    results = make_results(np.full((40, 5), 0.1234))
    page = open_report(segeval.write_report(results, out="r.html", pictures=0))
    texts = [p.extract_text() for p in pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages]
    row_pages = [text for text in texts if "0.1234" in text]
    assert len(row_pages) > 2 and all("status" in text for text in row_pages)
