"""Tests of the HTML report, its thumbnails and print layout, error maps and LaTeX tables."""

import base64
import io
import re
import shutil
import subprocess

import nibabel as nib
import numpy as np
import PIL.Image
import pypdf
import pytest
from pytest import approx

import segeval
from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorClassifier
from segeval.analysis.grades import Grades
from segeval.analysis.stored_case import StoredCase
from segeval.io.image import build_headerless_geometry
from segeval.io.scans import read_scan
from segeval.masks.mask import Mask
from segeval.report.colours import PREDICTION, REFERENCE, to_rgb_array
from segeval.report.figures import truncate_labels_uniquely
from segeval.report.thumbnails import render_thumbnail
from tests.report.pages import read_column
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    SAMPLES,
    make_affine,
    make_block,
    make_results,
    require_dataset,
    run_cli,
    save_nifti,
)
from tests.support.writers import REFERENCE as ORGANS
from tests.support.writers import make_ct_series, write_dicom_seg

MARKUP_NAME = "<img src=x onerror=alert(1)>$\\frac$ & <!--"


def read_thumbnails(path):
    encoded_images = re.findall(r"data:image/webp;base64,([^\"]+)", path.read_text("utf-8"))
    return [
        np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB"))
        for data in encoded_images
    ]


def find_colour(pixels, colour):
    rows, columns = np.nonzero((pixels == np.rint(to_rgb_array(colour))).all(axis=-1))
    return rows, columns


def test_table_sorts_filters_and_escapes_names(study, open_report):
    study.add(CUBE_SHIFTED_X, CUBE, "case_10").add(EMPTY, CUBE, "case_2").add(
        CUBE, CUBE, MARKUP_NAME
    ).add(None, CUBE, "lost")
    results = study.run(
        structures={"</script>" + MARKUP_NAME: 1},
        gates=[{"max_missed": 0}],
        prior_processing=MARKUP_NAME,
    )
    page = open_report(segeval.write_report(results, out="r.html", figures="figures"))
    assert "Incomplete" in page.inner_text(".tiles") and "Gates failed" in page.inner_text(".tiles")
    assert MARKUP_NAME in page.inner_text("#headline") and MARKUP_NAME in read_column(page, "case")
    page.click(".rows th:has-text('dice') button")
    assert read_column(page, "dice") == ["0.0000", "0.0000", "0.7500", "1.0000"]
    page.click(".rows th:has-text('dice') button")
    assert read_column(page, "dice")[0] == "1.0000"
    page.fill("#rows [name=search]", "CASE_")
    assert read_column(page, "case") == ["case_10", "case_2"]
    page.select_option("[name=status]", label="missed")
    assert read_column(page, "case") == ["case_2"]
    assert "&lt;/script&gt;" in (study.root / "figures/distribution-dice.svg").read_text("utf-8")
    assert (study.root / "figures/worst-1.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("blank_charts")
def test_large_table_is_paginated(open_report):
    dice = np.random.default_rng(0).random((2000, 50))
    page = open_report(segeval.write_report(make_results(dice), out="r.html", pictures=0))
    page.click(".rows th:has-text('dice') button")
    page.click("[name=next]")
    assert read_column(page, "dice") == [
        f"{value:.4f}" for value in np.sort(dice.round(4), axis=None)[25:50]
    ]
    assert page.inner_text(".position") == "26–50 of 100,000"


def test_optional_sections_are_rendered(study, open_report):
    probabilities = (0.9 * (CUBE_SHIFTED_X | make_block(np.s_[10, 10, 10]))).astype(np.float32)
    study.add(probabilities, CUBE).add(probabilities, EMPTY, "b")
    (study.root / "m.csv").write_text("case,site\na,north\nb,south")
    config = study.write_config(
        "metrics: [lesion_f1, dice]\nprediction: {kind: probabilities, sweep: [0.3, 0.95]}\n"
        "postprocess: {keep_largest: 1}\naggregate: {subgroups: [site]}"
    )
    assert study.run_cli("--config", config, "--manifest", "m.csv", "--report").code == 0
    titles = open_report(study.out / "report.html").locator("h2").all_inner_texts()
    assert {"Lesions", "Thresholds", "Post-processing", "Subgroups", "Confusion", "Methods"} <= set(
        titles
    )


def test_comparison_and_agreement_reports_render(tmp_path, open_report):
    for model in ("model_a", "model_b"):
        segeval.run(SAMPLES / model, SAMPLES / "references", out=model)
    run_cli("compare", "model_a", "model_b", "--out", "c", "--report")
    assert "Paired differences" in open_report(tmp_path / "c/report.html").inner_text("main")
    run_cli(
        "agreement",
        SAMPLES / "references",
        SAMPLES / "rater_b",
        "--model",
        SAMPLES / "model_a",
        "--out",
        "a",
    )
    assert run_cli("report", "a").code == 0
    assert "The model among the raters" in open_report(tmp_path / "a/report.html").inner_text(
        "main"
    )


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, -1], [1, 1]]])
def test_thumbnail_sides_and_aspect_ratio_ignore_file_orientation(study, orientation):
    """The reference is a cube of 20 mm. A false island lies to its right, front and top."""
    cube = make_block(np.s_[5:25, 5:15, 2:7], (50, 30, 14))
    for directory, array in zip(
        study.directories,
        (cube | make_block(np.s_[40:46, 24:27, 11:13], cube.shape), cube),
        strict=True,
    ):
        image = nib.Nifti1Image(array, make_affine((1, 2, 4), (-9, 3, 7)))
        nib.save(image.as_reoriented(np.array(orientation)), directory / "a.nii")
    aligned_case = StoredCase.from_results(study.run(), "a").reload_case()
    errors, geometry = (
        ErrorAnalysis(aligned_case.build_pair("1"), ErrorClassifier(aligned_case)),
        aligned_case.geometry,
    )
    overview = render_thumbnail(errors, 0, geometry, "mm").views[-1]
    assert overview.sides[0] + overview.sides[2] in ("RA", "RS", "AS")
    island, cube = (
        np.array(find_colour(overview.overlay, colour)) for colour in (PREDICTION, REFERENCE)
    )
    assert (island.min(axis=1) < cube.min(axis=1) - 50).all()  # left and top
    errors = ErrorAnalysis(errors.pair.with_masks(Mask(), errors.pair.reference), errors.classifier)
    for view in render_thumbnail(errors, 0, geometry, "mm").views:
        height, width = np.ptp(find_colour(view.overlay, REFERENCE), axis=1)
        assert height == approx(width, abs=1)


@pytest.mark.usefixtures("blank_charts")
def test_scan_is_embedded_only_on_request_with_window(study):
    save_nifti(study.root / "scans/a_0000.nii.gz", np.full(CUBE.shape, 100, np.int16))
    study.add(CUBE_SHIFTED_X, CUBE).run_cli("--report")
    report = study.out / "report.html"
    thumbnails_without_scan = read_thumbnails(report)
    run_cli("report", study.out, "--images", "scans", "--window", 0, 200)
    assert (
        len(thumbnails_without_scan),
        thumbnails_without_scan[0].mean() < 30,
        np.percentile(read_thumbnails(report)[0], 95) > 200,
    ) == (
        7,
        True,
        True,
    )
    study.run_cli()
    assert not report.exists()


@pytest.mark.usefixtures("blank_charts")
def test_dicom_series_is_read_as_scan(study):
    values = np.arange(ORGANS.size, dtype=np.uint16).reshape(ORGANS.shape)
    (study.root / "series").mkdir()
    for z, image in enumerate(make_ct_series()):
        image.set_pixel_data(values[:, :, z].T.copy(), "MONOCHROME2", 16)
        image.RescaleSlope, image.RescaleIntercept = 1, -1000
        image.save_as(study.root / "series" / f"IM{z * 3 % 7}", enforce_file_format=True)
    scan = read_scan(study.root / "series", build_headerless_geometry(ORGANS.shape, "mm"))
    ras_values = nib.as_closest_canonical(
        nib.Nifti1Image(scan.stored, scan.geometry.affine)
    ).get_fdata()
    assert np.array_equal(ras_values, values[::-1, ::-1] - 1000.0)
    write_dicom_seg(study.predictions / "a", np.roll(ORGANS, 1, axis=0))
    write_dicom_seg(study.references / "a", ORGANS)
    text = segeval.write_report(study.run(), out="r.html", images="series").read_text("utf-8")
    assert "level" in text and "No scan" not in text and "Secret" not in text


@pytest.mark.usefixtures("blank_charts")
def test_changed_input_gets_note_instead_of_thumbnail(study):
    study.add(CUBE_SHIFTED_X, CUBE).add(EMPTY, CUBE, "b").run_cli()
    study.add(CUBE, None)
    (study.references / "b.nii.gz").unlink()
    path = segeval.write_report(study.out, {"report": {"min_dice": {"small": 0.9}}})
    assert not read_thumbnails(path)
    assert "a.nii.gz has changed since the run" in path.read_text(
        "utf-8"
    ) and "b.nii.gz has moved" in path.read_text("utf-8")
    path.write_text("mine")
    assert (run_cli("report", study.out).code, path.read_text()) == (2, "mine")


def test_grades_follow_protocol_limits(study):
    island = CUBE | make_block(np.s_[11, 11, :8])
    for name, prediction in zip("abcde", (CUBE, island, CUBE_SHIFTED_X, EMPTY, EMPTY), strict=True):
        study.add(prediction, EMPTY if name == "e" else CUBE, name)
    results = study.run(report={"kinds": {"1": "large"}, "max_hd95_mm": {"large": 2}})
    grades = Grades.from_results(results, results.protocol.report)
    assert grades.cells.ravel().tolist() == [0, 1, 2, 4, -1]


def test_error_maps_match_oracle(study):
    study.add(CUBE_SHIFTED_X, CUBE, spacing=(2, 1, 1)).run_cli()
    assert run_cli("report", study.out, "--maps", "a").code == 0
    errors, distances = (
        nib.load(study.out / f"maps/a_{kind}.nii.gz") for kind in ("errors", "distances")
    )
    assert np.array_equal(
        errors.dataobj,
        np.select([(CUBE & CUBE_SHIFTED_X) > 0, CUBE_SHIFTED_X > 0, CUBE > 0], [1, 2, 3]),
    )
    assert np.array_equal(errors.affine, make_affine((2, 1, 1)))
    prediction_border, reference_border = (
        oracle.find_border(CUBE_SHIFTED_X > 0),
        oracle.find_border(CUBE > 0),
    )
    assert distances.get_fdata()[prediction_border] == approx(
        oracle.compute_distances(prediction_border, reference_border, (2, 1, 1))
    )
    assert run_cli("report", study.out, "--maps", "nobody").code == 2


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [
        (EMPTY, EMPTY),
        (CUBE_SHIFTED_X[3], CUBE[3]),
        (CUBE_SHIFTED_X[:, 3:4], CUBE[:, 3:4]),
        (CUBE, EMPTY),
        (CUBE, CUBE),
    ],
)
def test_degenerate_cohorts_get_report(study, prediction, reference):
    assert study.add(prediction, reference).run_cli("--report").code == 0
    assert len(read_thumbnails(study.out / "report.html")) == (
        0 if (prediction == reference).all() else 3 if reference.any() else 4
    )


def get_captions(study, **protocol):
    text = segeval.write_report(study.run(**protocol), out="r.html").read_text("utf-8")
    return re.findall(r'<p class="piece">(.*)</p>', text)


@pytest.mark.usefixtures("blank_charts")
def test_caption_describes_dominant_error_component(study):
    shape = (140, 30, 30)
    organ = make_block(np.s_[2:22, 2:22, 2:22], shape)
    island, small_island = (
        make_block(np.s_[100:112, 4:12, 4:12], shape),
        make_block(np.s_[136:138, 4:6, 4:6], shape),
    )
    assert get_captions(study.add(organ | island | small_island, organ)) == [
        "A false island of 0.77 ml, 79 mm away."
    ]
    study.add(make_block(np.s_[2:9, 2:22, 2:22], shape) | small_island, organ)
    assert get_captions(study) == [
        "A missed region of 4.4 ml, up to 13 mm off."
    ]  # 11 layers beyond 2 mm
    study.add(organ - make_block(np.s_[7:17, 7:17, 7:17], shape) | small_island, organ)
    assert get_captions(study) == ["A missed cavity of 1 ml, up to 4 mm off."]  # the cavity's wall


@pytest.mark.usefixtures("blank_charts")
def test_worst_rows_get_thumbnails_and_others_view_command(study, open_report):
    for index in range(5):
        study.add(
            np.roll(CUBE, 3, 0) + 2 * np.roll(CUBE, 6, 2),
            CUBE + 2 * np.roll(CUBE, 6, 2),
            f"c{index}",
        )
    study.add(CUBE + 2 * np.roll(CUBE_SHIFTED_X, 6, 2), CUBE + 2 * np.roll(CUBE, 6, 2), "it's fine")
    page = open_report(segeval.write_report(study.run(), out="r.html", pictures=5))
    assert [text.split()[:2] for text in page.locator("article h3").all_inner_texts()] == [
        ["Label", "1"]
    ] * 5
    page.click(".rows tbody tr")
    assert page.inner_text("dialog h3").startswith("Label 1 in c0")
    page.click("#close-preview")
    page.fill("#rows [name=search]", "fine label 2")
    page.click(".rows tbody tr")
    assert page.inner_text("#command code") == "segeval view . '--case=it'\\''s fine' --structure=2"


@pytest.mark.parametrize(
    ("query", "expected_cases"),
    [("failed", ["case_2"]), ("Label 14", ["case_2", "case_21"]), ("case 2", ["case_2", "case_2"])],
)
@pytest.mark.usefixtures("blank_charts")
def test_search_matches_displayed_text(study, open_report, query, expected_cases):
    study.add(EMPTY, 2 * CUBE, "case_2").add(14 * CUBE, 14 * CUBE, "case_21")
    page = open_report(segeval.write_report(study.run(), out="r.html", pictures=0))
    page.fill("#rows [name=search]", query)
    assert sorted(read_column(page, "case")) == expected_cases


@pytest.mark.usefixtures("blank_charts")
def test_verdict_lists_unscored_cases_and_failed_gates(study, open_report):
    study.add(CUBE_SHIFTED_X, CUBE).add(None, CUBE, "lost").add(CUBE, CUBE, "cut")
    (study.predictions / "cut.nii.gz").write_bytes(b"\x1f\x8b")
    results = study.run(gates=[{"metric": "dice", "min": 0.9}])
    verdict = open_report(segeval.write_report(results, out="r.html")).inner_text("#verdict")
    assert verdict.startswith("Incomplete: 2 of 3 cases")
    assert all(
        word in verdict
        for word in (
            "lost:",
            "cut:",
            "A gate failed",
            "structure is label 1,",
            "unscored case at the worst",
        )
    )


@pytest.mark.usefixtures("blank_charts")
def test_printed_report_has_all_rows_and_columns(open_report):
    dice = np.random.default_rng(1).random((3, 41))
    metrics = ["dice", "iou", "hd95", "hd", "assd", "masd", "nsd", "precision", "recall", "rve"]
    page = open_report(
        segeval.write_report(make_results(dice, metrics=metrics), out="r.html", pictures=0)
    )
    headings = page.locator(".rows th").all_inner_texts()
    pages = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    text = " ".join(" ".join(pdf_page.extract_text() for pdf_page in pages).split())
    assert all(f"{value:.4f}" in text for value in dice.ravel())
    assert all(heading in text for heading in headings)
    page = open_report(
        segeval.write_report(make_results(np.ones((30, 20))), out="r.html", pictures=0)
    )
    pages = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    assert any("500 of 600 rows" in pdf_page.extract_text() for pdf_page in pages)


@pytest.mark.usefixtures("blank_charts")
def test_printed_public_data_report_has_all_thumbnails(open_report):
    directory = require_dataset("head-neck")
    results = segeval.run(directory / "prediction", directory / "reference", jobs=1)
    page = open_report(segeval.write_report(results, out="r.html"))
    pages = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    assert sum(pdf_page.extract_text().count("mm wide") for pdf_page in pages) == 24


def test_truncated_labels_stay_unique():
    names = ["University Hospital North Wing", "University Hospital South Wing"]
    north, south = truncate_labels_uniquely(names)
    assert "North" in north and "South" in south


def test_probability_and_checkpoint_figures_are_rendered(study, open_report):
    probabilities = (0.9 * (CUBE_SHIFTED_X | make_block(np.s_[10, 10, 10]))).astype(np.float32)
    study.add(probabilities, CUBE).add(probabilities, EMPTY, "b")
    config = study.write_config(
        "metrics: [dice, lesion_ap, ece]\nprediction: {kind: probabilities}"
    )
    assert study.run_cli("--config", config, "--report").code == 0
    page = open_report(study.out / "report.html")
    assert [page.get_by_alt_text(title).count() for title in ("FROC", "Reliability")] == [1, 1]
    run_cli("compare", "epoch_10=out", "epoch_2=out", "epoch_5=out", "--out", "c", "--report")
    page = open_report(study.root / "c/report.html")
    assert "checkpoints" in page.inner_text("nav").lower()
    assert "share the first place" in page.inner_text("main")


def test_latex_tables_compile_and_fit_page(study):
    if not shutil.which("pdflatex") or subprocess.call(["kpsewhich", "booktabs.sty"]):
        pytest.skip("pdflatex with booktabs is not installed")
    labels = np.repeat(np.arange(1, 105, dtype=np.uint8), 3)[:, None, None] * CUBE[2, 2:6, 2:6]
    study.add(labels, labels).add(np.roll(labels, 1, 0), labels, "b").run_cli()
    run_cli(
        "compare",
        "\N{GREEK SMALL LETTER ALPHA}0.5_#1=out",
        "北京=out",
        "c=out",
        "d=out",
        "--out",
        "c",
    )
    raters = SAMPLES / "references", SAMPLES / "rater_b"
    run_cli("agreement", *raters, "--model", SAMPLES / "model_a", "--out", "a")
    (study.root / "t.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{c/tables.tex}\input{a/tables.tex}\end{document}"
    )
    completed = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "t.tex"], capture_output=True
    )
    assert (
        completed.returncode,
        b"too large" in completed.stdout,
        b"Overfull" in completed.stdout,
    ) == (0, 0, 0)


@pytest.mark.parametrize(("size", "note"), [(12, "level"), (24, "has no header to align them by")])
@pytest.mark.usefixtures("blank_charts")
def test_rgb_scan_requires_matching_size(study, size, note):
    (study.root / "scans").mkdir()
    PIL.Image.new("RGB", (size, size), (200, 90, 10)).save("scans/a.png")
    for directory, mask in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        PIL.Image.fromarray(mask[..., 3]).save(directory / "a.png")
    assert note in segeval.write_report(study.run(), out="r.html", images="scans").read_text(
        "utf-8"
    )
