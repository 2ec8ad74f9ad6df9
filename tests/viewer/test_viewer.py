"""Tests of the viewer's server, and of its page in a browser."""

import io
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from starlette.testclient import TestClient

import segeval
from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorClassifier
from segeval.analysis.stored_case import StoredCase
from segeval.report.colours import ERROR_TYPE_COLOURS, PREDICTION, to_rgb_array
from segeval.storage.output_files import LESIONS
from segeval.viewer.cases import Viewer
from segeval.viewer.server import create_application
from tests.support import oracle
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, make_block, make_mask, run_cli, save_nifti

MARKUP_NAME = "<img src=x onerror=alert(1)> & #1"
ISLAND = make_block(np.s_[9:11, 2:5, 2:4])
SINGLE_VOXEL = make_block(np.s_[11, 11, 11])
ROW_QUERY = {"token": "secret", "model": "m", "case": "a", "structure": "1"}


def make_client(results):
    return TestClient(
        create_application(Viewer({"m": results}, None), "secret"), "http://localhost:1"
    )


@pytest.fixture
def open_viewer(browser):
    page, page_errors, servers = browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: page_errors.append(message))

    def start_viewer(*arguments):
        command = [sys.executable, "-m", "segeval", "view", *map(str, arguments), "--no-browser"]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        url = servers[0].stdout.readline().strip()
        base_url = url.partition("?")[0]
        assert base_url.startswith("http://127.0.0.1:")
        page.on(
            "request",
            lambda request: (
                request.url.startswith((base_url, "data:")) or page_errors.append(request)
            ),
        )
        page.goto(url)
        return page

    yield start_viewer
    page.close()
    for server in servers:
        server.kill()
        server.communicate()
    assert not page_errors


def wait_for_text(page, selector, text):
    page.locator(selector, has_text=text).wait_for(timeout=20_000)
    return True


def test_keyboard_navigation_updates_component_and_url(study, open_viewer):
    study.add(CUBE | ISLAND | SINGLE_VOXEL, CUBE, MARKUP_NAME).add(CUBE, CUBE, "b").run_cli()
    page = open_viewer(study.out)
    assert (
        wait_for_text(page, "#title", f"Label 1 in {MARKUP_NAME}")
        and page.locator("canvas").count() == 3
    )
    assert wait_for_text(page, "#piece", "Piece 1 of 2: a false island of 0.012 ml, 4 mm away")
    page.keyboard.press("n")
    assert wait_for_text(page, "#piece", "Piece 2 of 2") and wait_for_text(
        page, "#where", "voxel 11, 11, 11"
    )
    page.keyboard.press("ArrowDown")
    page.wait_for_url(lambda url: "at=11%2C11%2C10" in url)
    page.reload()
    assert wait_for_text(page, "#piece", "Piece 2 of 2") and wait_for_text(
        page, "#where", "voxel 11, 11, 10"
    )
    page.keyboard.press("j")
    assert wait_for_text(page, "#piece", "No voxel is wrong.")
    page.go_back()
    assert wait_for_text(page, "#where", "voxel 11, 11, 10")
    page.locator("canvas[data-slice='10']").wait_for()
    assert not page.inner_text("#note")
    page.hover("canvas")
    page.mouse.wheel(0, 100)
    assert wait_for_text(page, "#where", "voxel 11, 11, 9")


def test_models_display_side_by_side_and_export_as_one_image(study, open_viewer):
    save_nifti(study.root / "scans/a_0000.nii.gz", np.full(CUBE.shape, 100, np.int16))
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    save_nifti(study.root / "other/a.nii.gz", CUBE | ISLAND)
    run_cli("run", "other", study.references, "--out", "second")
    page = open_viewer("first=out", "second", "--images", "scans")
    assert wait_for_text(page, "#where", "level") and page.locator("canvas").count() == 6
    assert page.locator(".panel b").all_inner_texts() == ["first", "second"]
    with page.expect_download() as download:
        page.click("#save")
    width, height = PIL.Image.open(download.value.path()).size
    assert 2 / 3 < height / width < 1  # two rows of three planes, and their headings


def test_lesion_click_moves_cursor(study, open_viewer):
    study.add(CUBE | SINGLE_VOXEL, CUBE).run_cli("--set", "metrics=[lesion_f1]")
    page = open_viewer(study.out)
    page.click("#tabs [value=lesions]")
    page.fill("#lesions [name=search]", "false")
    page.click("#lesions tbody tr")
    assert wait_for_text(page, "#where", "voxel 11, 11, 11")


def test_server_requires_token_host_and_known_row(study):
    client = make_client(study.add(CUBE_SHIFTED_X, CUBE).run())
    assert client.get("/row", params=ROW_QUERY).status_code == 200
    for path in ("/", "/rows", "/row", "/picture", "/elsewhere"):
        assert client.get(path, params=ROW_QUERY | {"token": "guess"}).status_code == 403
        assert (
            client.get(path, params=ROW_QUERY, headers={"host": "example.test"}).status_code == 403
        )
    for invalid_query in (
        {"case": "../refs/a"},
        {"structure": "9"},
        {"model": "n"},
        {"piece": "x"},
    ):
        assert client.get("/row", params=ROW_QUERY | invalid_query).status_code == 404


def test_changed_input_is_reported_and_not_rendered(study):
    client = make_client(study.add(CUBE_SHIFTED_X, CUBE).run())
    assert client.get("/row", params=ROW_QUERY).json()["pieces"] == 2
    study.add(CUBE | ISLAND, None)
    (panel,) = client.get("/row", params=ROW_QUERY).json()["panels"]
    assert not panel["drawn"] and "a.nii.gz has changed since the run" in panel["note"]


@pytest.mark.parametrize(
    ("protocol", "is_rendered"),
    [
        ({}, True),
        ({"postprocess": {"keep_largest": 1}}, False),
        ({"prediction": {"kind": "probabilities", "threshold": 0.7}}, False),
        ({"ignore_label": 7}, False),
    ],
)
def test_rendered_mask_equals_scored_mask(study, protocol, is_rendered):
    study.add((0.9 * CUBE + 0.6 * ISLAND).astype(np.float32), CUBE + 7 * ISLAND)
    full_protocol = {"prediction": {"kind": "probabilities"}, "structures": [1], **protocol}
    slice_query = {"at": "9,3,3", "centre": "10,3,3", "width": 4, "panel": 0, "plane": 0}
    response = make_client(study.run(**full_protocol)).get(
        "/picture", params=ROW_QUERY | slice_query
    )
    pixels = np.asarray(PIL.Image.open(io.BytesIO(response.content)))
    assert (pixels == np.rint(to_rgb_array(PREDICTION))).all(axis=-1).any() == is_rendered


def test_error_components_match_scipy(study):
    aligned_case = StoredCase.from_results(study.add(CUBE_SHIFTED_X, CUBE).run(), "a").reload_case()
    pair = aligned_case.build_pair("1")

    @given(st.lists(arrays(bool, (6, 5, 4)), min_size=2, max_size=2))
    def check_components(masks):
        masked_pair = pair.with_masks(*(make_mask(np.uint8(side)) for side in masks))
        errors, sizes = ErrorAnalysis(masked_pair, ErrorClassifier(aligned_case)), []
        for sides in (masks, masks[::-1]):
            for typed in oracle.classify_errors(*sides, np.False_, 1, 2, "island").values():
                sizes += np.bincount(ndimage.label(typed, np.ones((3, 3, 3)))[0].ravel())[
                    1:
                ].tolist()
        components = [errors.get_component(index) for index in range(len(errors))]
        assert [component.mask.count for component in components] == sorted(sizes, reverse=True)
        for component in components:
            voxel_values = [mask[tuple(component.voxel)] for mask in masks]
            assert voxel_values == [component.is_false_positive, not component.is_false_positive]

    check_components()


def test_errors_are_coloured_and_filtered_by_type(study):
    client = make_client(study.add(CUBE_SHIFTED_X | make_block(np.s_[9:11, 9:11, 3:5]), CUBE).run())
    view = {"panel": 0, "plane": 0, "at": "4,4,4", "centre": "6,6,4", "width": 14, "layer": "types"}
    for error_type, expected, piece_count in (
        ("", {"island", "boundary"}, 3),
        ("island", {"island"}, 1),
    ):
        query = ROW_QUERY | {"type": error_type}
        assert client.get("/row", params=query).json()["pieces"] == piece_count
        pixels = np.asarray(
            PIL.Image.open(io.BytesIO(client.get("/picture", params=query | view).content))
        )
        colours = {
            name: np.rint(to_rgb_array(colour)) for name, colour in ERROR_TYPE_COLOURS.items()
        }
        assert {
            name for name, rgb in colours.items() if (pixels == rgb).all(axis=-1).any()
        } == expected


def test_invalid_view_options_are_rejected(study):
    segeval.run(*study.add(CUBE_SHIFTED_X, CUBE).directories, out="out")
    for options in (["--case", "b"], ["--images", "nowhere"]):
        assert run_cli("view", "out", *options).code == 2


def test_panels_share_scale_and_skip_unscored_structures(study):
    near = study.add(CUBE_SHIFTED_X, CUBE).run(
        structures={"x": 1, "y": 2}, empty={"reference": "skip"}
    )
    save_nifti(study.root / "other/a.nii.gz", CUBE | ISLAND)
    far = segeval.run("other", study.references, {"structures": {"x": 1, "z": 3}})
    viewer = Viewer({"near": near, "far": far}, None)
    assert viewer.describe_row("near", "a", "x", {})["largest"] == 5
    for model, structure, expected in (("near", "y", [False, False]), ("far", "z", [False, True])):
        assert [
            panel["drawn"] for panel in viewer.describe_row(model, "a", structure, {})["panels"]
        ] == expected


def test_components_use_disagreeing_rater(study):
    save_nifti(study.root / "second/a.nii.gz", CUBE | ISLAND)
    results = segeval.run(*study.add(CUBE, CUBE).directories, raters=["second"])
    description = Viewer({"m": results}, None).describe_row("m", "a", "1", {})
    assert description["caption"].startswith("a missed component of 0.012 ml")


def test_page_steps_through_an_audit_without_predictions(tmp_path, open_viewer):
    for index in range(10):
        array = make_block(np.s_[2:6, 2 : 4 + index, 2:6], (40, 16, 12), label=index != 1)
        array[30, 3, 4] = index == 2
        save_nifti(tmp_path / f"refs/c{index}.nii", array)
    segeval.audit(tmp_path / "refs", out=tmp_path / "audit")
    page = open_viewer(tmp_path / "audit")
    page.wait_for_selector("#note:has-text('It is absent')")
    assert page.inner_text("#title") == "Label 1 in c1"
    assert page.inner_text("#piece") == ""
    assert page.locator("#rows tbody tr").count() == 2
    page.keyboard.press("j")
    page.wait_for_selector("#note:has-text('1 island')")
    assert page.inner_text("#piece") == "2 pieces"
    assert "voxel 30, 3, 4" in page.inner_text("#where")
    assert page.locator("#panels canvas").count() == 3


@pytest.mark.parametrize("has_raters", [False, True])
def test_each_listed_lesion_opens_with_cursor_inside(study, has_raters):
    random = np.random.default_rng(0)
    masks = {
        side: np.uint8(random.random((9, 8, 7)) < 0.06) for side in ("prediction", "reference")
    }
    raters = []
    if has_raters:  # the consensus is the reference, while the main panel is the dissenting rater's
        raters = ["second", "third"]
        save_nifti(study.root / "second/a.nii.gz", masks["reference"])
        save_nifti(study.root / "third/a.nii.gz", np.roll(masks["reference"], 3, axis=0))
    results = segeval.run(
        *study.add(*masks.values()).directories, {"metrics": ["lesion_f1"]}, raters=raters
    )
    client = make_client(results)
    records = list(results.sheets[LESIONS].records())
    assert len(records) > 10
    for _, _, side, lesion_id, _, _, *centroid in (record[:9] for record in records):
        response = client.get("/row", params=ROW_QUERY | {"lesion": f"{side},{lesion_id}"}).json()
        labels = ndimage.label(masks[side], np.ones((3, 3, 3)))[0]
        voxels = np.argwhere(labels == labels[tuple(response["at"])])
        assert voxels.mean(axis=0) == pytest.approx(centroid)
        assert response["lesionBounds"] == [voxels.min(0).tolist(), (voxels.max(0) + 1).tolist()]
    for invalid_lesion in ("reference,999", "other,1", "1"):
        assert client.get("/row", params=ROW_QUERY | {"lesion": invalid_lesion}).status_code == 404
