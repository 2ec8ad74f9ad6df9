"""Tests of which rows get an image, which error it marks, and the dialog that shows it."""

from unittest import mock

import numpy as np
import pytest

import segeval
from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorClassifier
from segeval.analysis.grades import GRADES, Criterion, Grades
from segeval.analysis.stored_case import StoredCase
from segeval.report import worst_cases
from tests.support import oracle
from tests.support.helpers import CUBE, EMPTY, make_block

pytestmark = pytest.mark.usefixtures("blank_charts")

SHAPE = (120, 40, 40)
ORGAN = make_block(np.s_[2:32, 2:32, 2:32], SHAPE)


def load_errors(results):
    """Return the `ErrorAnalysis` and the `WorstScore` of the first row."""
    score = Grades.from_results(results, results.protocol.report).find_worst_score(0, 0)
    aligned_case = StoredCase.from_results(results, "a").reload_case()
    return ErrorAnalysis(aligned_case.build_pair("1"), ErrorClassifier(aligned_case)), score


def find_marked_component(results):
    errors, score = load_errors(results)
    return score.criterion, errors.get_component(errors.find_dominant_component(score))


@pytest.fixture
def bad_results(study):
    """Results with 30 rows, each with a Dice of 0.25."""
    reference = CUBE + 2 * np.roll(CUBE, 6, 2)
    for index in range(15):
        study.add(np.roll(reference, 3, 0), reference, f"c{index}")
    return study.run()


@pytest.mark.parametrize("seed", range(4))
def test_marked_error_is_as_distant_as_hd95(study, seed):
    """A missed slab has more volume and surface than the islands that determine HD95."""
    rng = np.random.default_rng(seed)
    prediction = make_block(np.s_[2:32, 2:32, 2 : rng.integers(16, 21)], SHAPE)
    for y in range(2, 38, 7):
        x = rng.integers(80, 110)
        prediction |= make_block(np.s_[x : x + 4, y : y + 4, 4:9], SHAPE)
    borders = oracle.find_border(prediction > 0), oracle.find_border(ORGAN > 0)
    hd95 = np.percentile(oracle.compute_distances(*borders, (1, 1, 1)), 95)
    criterion, component = find_marked_component(study.add(prediction, ORGAN).run())
    assert criterion == Criterion.DISTANCE and component.is_island
    assert component.distance + 4 >= hd95 > 45


def test_marked_error_ignores_island_that_does_not_change_hd95(study):
    prediction = make_block(np.s_[2:32, 2:32, 2:22], SHAPE)
    prediction |= make_block(np.s_[100:104, 4:8, 4:8], SHAPE)
    criterion, component = find_marked_component(study.add(prediction, ORGAN).run())
    assert (criterion, component.is_false_positive, component.distance) == (
        Criterion.DISTANCE,
        False,
        10,
    )


@pytest.mark.parametrize("metrics", [["dice", "lesion_f1"], ["lesion_dice"], ["lesion_hd95"]])
def test_missed_lesion_is_marked_instead_of_larger_error(study, metrics):
    reference = ORGAN | make_block(np.s_[40:44, 4:8, 4:8], SHAPE)
    results = study.add(np.roll(ORGAN, 1, 0), reference).run(metrics=metrics)
    criterion, component = find_marked_component(results)
    assert (criterion, component.mask.count) == (Criterion.LESIONS, 4**3)


def compute_corrected_score(prediction, reference, component, metric, spacing):
    """Return the oracle's loss in `metric` after flipping the voxels of `component`."""
    prediction = prediction ^ component.mask.to_dense((0, 0, 0), prediction.shape).astype(bool)
    if metric == "dice":
        return 1 - oracle.compute_overlap_metrics(prediction, reference)["dice"]
    borders = oracle.find_border(prediction), oracle.find_border(reference)
    source, target = borders[:: -1 if metric == "hd95_ref_to_pred" else 1]
    distances = [oracle.compute_distances(source, target, spacing)]
    if metric in ("hd95", "hd95_pooled"):
        distances.append(oracle.compute_distances(target, source, spacing))
    if metric == "hd95_pooled":
        distances = [np.concatenate(distances)]
    return max(np.percentile(side, 95) for side in distances)


@pytest.mark.parametrize("seed", range(6))
def test_marked_error_gains_most_dice(study, seed):
    """At a low Dice, a missed voxel costs more than a false one, so the largest need not win."""
    rng, spacing = np.random.default_rng(seed), (0.7, 1, 2.5)
    prediction = make_block(np.s_[2:32, 2:32, 2 : rng.integers(12, 20)], SHAPE)
    prediction |= make_block(np.s_[60 : rng.integers(75, 100), 2:32, 2:32], SHAPE)
    results = study.add(prediction, ORGAN, spacing=spacing).run(metrics=["dice"])
    errors, score = load_errors(results)
    losses = [
        compute_corrected_score(prediction > 0, ORGAN > 0, errors.get_component(i), "dice", spacing)
        for i in range(len(errors))
    ]
    assert losses[errors.find_dominant_component(score)] == min(losses)


@pytest.mark.parametrize("metric", ["hd95", "hd95_pooled", "hd95_pred_to_ref", "hd95_ref_to_pred"])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_marked_error_gains_most_distance_under_each_rule(study, metric, is_swapped):
    """Each side has a component that the other lacks, one of them more distant."""
    spacing = (0.7, 1, 2.5)
    sides = [
        ORGAN | make_block(np.s_[50:62, 2:14, 2:14], SHAPE),
        ORGAN | make_block(np.s_[100:114, 20:34, 20:34], SHAPE),
    ]
    prediction, reference = sides[:: -1 if is_swapped else 1]
    errors, score = load_errors(
        study.add(prediction, reference, spacing=spacing).run(metrics=[metric])
    )
    losses = [
        compute_corrected_score(
            prediction > 0, reference > 0, errors.get_component(i), metric, spacing
        )
        for i in range(len(errors))
    ]
    assert score.criterion == Criterion.DISTANCE
    assert losses[errors.find_dominant_component(score)] == min(losses)


def test_marked_error_gains_most_hd95_although_another_is_more_distant(study):
    """The cube has most of the furthest 5% of the border, but without the bar it is under 5%."""
    bar = make_block(np.s_[50:90, 4:10, 4:10], SHAPE)
    prediction = ORGAN | bar | make_block(np.s_[100:107, 4:11, 4:11], SHAPE)
    errors, score = load_errors(study.add(prediction, ORGAN).run())
    component = errors.get_component(errors.find_dominant_component(score))
    assert compute_corrected_score(prediction > 0, ORGAN > 0, component, "hd95", (1, 1, 1)) == 0


@pytest.mark.parametrize("seed", range(3))
def test_caption_volumes_and_distances_match_oracle(study, seed):
    rng, spacing = np.random.default_rng(seed), (0.7, 1, 2.5)
    gap, depth = rng.integers(10, 60), rng.integers(4, 10)
    prediction = make_block(np.s_[2:32, 2:32, 2 : 32 - depth], SHAPE)
    prediction |= make_block(np.s_[31 + gap : 35 + gap, 4:8, 4:8], SHAPE)
    errors, _ = load_errors(study.add(prediction, ORGAN, spacing=spacing).run())
    end, island = map(errors.get_component, range(len(errors)))
    voxel_ml = np.prod(spacing) / 1000
    assert (end.volume_ml, end.distance) == pytest.approx((900 * depth * voxel_ml, 2.5 * depth))
    assert (island.volume_ml, island.distance) == pytest.approx((64 * voxel_ml, 0.7 * gap))


def test_lesion_with_other_label_is_marked_instead_of_ignored_speck(study):
    lesion = make_block(np.s_[60:66, 4:10, 4:10], SHAPE)
    reference = ORGAN | lesion | make_block(np.s_[90, 4, 4], SHAPE)
    results = study.add(ORGAN + 2 * lesion, reference).run(
        structures=[1, 2], metrics=["lesion_f1"], lesions={"min_volume_mm3": 5}
    )
    criterion, component = find_marked_component(results)
    assert (criterion, component.mask.count) == (Criterion.LESIONS, 6**3)


def test_lesion_under_match_threshold_is_marked_instead_of_larger_error(study):
    reference = ORGAN | make_block(np.s_[60:66, 4:10, 4:10], SHAPE)
    prediction = np.roll(ORGAN, 1, 0) | make_block(np.s_[60:61, 4:10, 4:10], SHAPE)
    results = study.add(prediction, reference).run(
        metrics=["lesion_f1"], lesions={"matching": "iou", "threshold": 0.5}
    )
    criterion, component = find_marked_component(results)
    assert criterion == Criterion.LESIONS and component.mask.bounds[0][0] > 60


def test_only_rows_without_overlap_are_graded_failed(study):
    study.add(make_block(np.s_[2:32, 2:32, 2:20], SHAPE), ORGAN)  # Dice 0.75, HD95 12 mm
    study.add(np.roll(ORGAN, 40, 0), ORGAN, "b").add(EMPTY, CUBE, "c")
    results = study.run()
    grade_indices = Grades.from_results(results, results.protocol.report).cells.ravel()
    names = [GRADES[index].name for index in grade_indices]
    assert names == ["Beyond both limits", "Failed", "Failed"]


def test_every_bad_row_shows_its_image(bad_results, open_report):
    page = open_report(segeval.write_report(bad_results, out="r.html"))
    assert page.locator("#worst article").count() == 24
    page.click(".rows tbody tr")
    titles = set()
    for _ in range(30):
        titles.add(page.inner_text("dialog h3"))
        assert page.locator("dialog img").first.evaluate(
            "image => image.decode().then(() => image.naturalWidth)"
        )
        page.keyboard.press("ArrowRight")
    assert len(titles) == 30


def test_compact_images_stop_at_byte_limit(bad_results, monkeypatch):
    monkeypatch.setattr("segeval.report.worst_cases._MAX_COMPACT_BYTES", 1)
    text = segeval.write_report(bad_results, out="r.html").read_text("utf-8")
    assert text.count("<article") == 24 and "without an image in this file: 6;" in text


@pytest.mark.parametrize(
    ("limits", "read_count"),
    [({"_MAX_COMPACT_BYTES": 1, "_BATCH_SIZE": 4}, 4), ({"_MAX_CASE_COUNT": 6}, 6)],
)
def test_no_case_is_read_beyond_limits(bad_results, monkeypatch, limits, read_count):
    for name, value in {"_DEFAULT_COUNT": 2, **limits}.items():
        monkeypatch.setattr(worst_cases, name, value)
    grades = Grades.from_results(bad_results, bad_results.protocol.report)
    selected = worst_cases.select_worst_cases(bad_results, grades, None)
    with mock.patch.object(
        StoredCase, "reload_case", autospec=True, side_effect=StoredCase.reload_case
    ) as reload_case:
        rendered = worst_cases.render_worst_cases(bad_results, selected, None, None, 1)
    assert reload_case.call_count == read_count
    assert sum(not worst.is_compact for worst in rendered) == 2


@pytest.mark.parametrize("pictures", [0, 1])
def test_back_and_escape_return_to_row(bad_results, open_report, pictures):
    page = open_report(segeval.write_report(bad_results, out="r.html", pictures=pictures))
    page.click("nav >> text=All rows")
    for close_dialog in (page.go_back, lambda: page.keyboard.press("Escape")):
        row = page.locator(".rows tbody tr").nth(0 if pictures else 24)
        row.focus()
        scroll_position = page.evaluate("scrollY")
        page.keyboard.press("Enter")
        assert 0 <= page.locator("dialog h3").bounding_box()["y"] < 200
        assert ("no image of that row" in page.inner_text("dialog")) == (not pictures)
        close_dialog()
        page.wait_for_function("() => !history.state && document.activeElement.matches('.chosen')")
        assert page.locator("dialog").is_hidden() and page.evaluate("scrollY") == scroll_position
