"""Tests of post-processing into one label map, and of `apply`, which writes it."""

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import segeval
from tests.support import writers
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, Study, make_block, run_cli, save_nifti

ISLAND = make_block(np.s_[10:12, 10:12, 10:12])
KEEP_LARGEST = {"postprocess": {"keep_largest": 1}}
STEPS = st.fixed_dictionaries(
    {},
    optional={
        "smooth_mm": st.just(0.8),
        "close_mm": st.just(1.5),
        "fill_holes": st.just(True),
        "min_volume_mm3": st.just(6),
        "keep_largest": st.integers(1, 2),
    },
)


def load_array(path):
    return np.asarray(nib.load(path).dataobj)


def score_without_raw(predictions, references, protocol):
    results = segeval.run(predictions, references, protocol)
    assert results.complete, results.findings
    return [
        {key: value for key, value in row.items() if not key.startswith(("raw_", "removed_"))}
        for row in results.rows
    ]


@settings(max_examples=30)
@given(
    seed=st.integers(0, 9999),
    labels=st.sampled_from(
        [[[1], [2], [3]], [[1, 2, 3], [2, 3], [3]], [[1, 2], [2, 3], [4]], [[1, 3], [2]]]
    ),
    steps=st.lists(STEPS, min_size=3, max_size=3),
    general=st.sampled_from([{}, {"keep_largest_foreground": 1}]),
    reading=st.sampled_from(
        [{}, {"relabel": {1: 2, 2: 1}}, {"relabel": {3: 1}}, {"background": 2}]
    ),
)
def test_scoring_the_output_equals_scoring_under_the_protocol(
    tmp_path_factory, seed, labels, steps, general, reading
):
    rng, study = np.random.default_rng(seed), Study(tmp_path_factory.mktemp("apply"))
    fields = ndimage.gaussian_filter(rng.normal(size=(2, 4, 12, 11, 10)), (0, 0, 0.8, 0.8, 0.8))
    fields[:, 0] += 0.25
    study.add(*fields.argmax(axis=1).astype(np.uint8), spacing=(1, 1, 1.5))
    plain = {"structures": dict(zip("abc", labels, strict=False)), "prediction": reading}
    structures = {
        n: {"reference": r, "postprocess": s} for n, r, s in zip("abc", labels, steps, strict=False)
    }
    protocol = plain | {"structures": structures, "postprocess": general}
    assert segeval.apply(study.predictions, protocol, study.out)["written"] == ["a"]
    expected = score_without_raw(*study.directories, protocol)
    assert score_without_raw(study.out, study.references, plain) == expected


def test_overlap_rule(study):
    organ = make_block(np.s_[1:8, 1:8, 1:8])
    prediction = organ + make_block(np.s_[2:4, 2:4, 2:4]) + make_block(np.s_[6, 6, 6])
    prediction[5, 2, 2] = 0
    study.add(prediction, None)
    # The cavity is filled, but the other structure keeps its voxels.
    segeval.apply(study.predictions, {"postprocess": {"fill_holes": True}}, study.out)
    assert (load_array(study.out / "a.nii.gz") == np.maximum(prediction, organ)).all()
    # A voxel that leaves the inner structure stays in the outer one.
    nested = {"outer": [1, 2], "inner": {"reference": 2, **KEEP_LARGEST}}
    segeval.apply(study.predictions, {"structures": nested}, study.out)
    assert (load_array(study.out / "a.nii.gz") == prediction - make_block(np.s_[6, 6, 6])).all()


def test_largest_foreground_keeps_the_lesions_of_an_organ(study):
    reference = (
        make_block(np.s_[1:8, 1:8, 1:8]) + make_block(np.s_[2, 2, 2]) + make_block(np.s_[6, 6, 6])
    )
    rows = (
        study.add(reference + 2 * ISLAND, reference)
        .run(postprocess={"keep_largest_foreground": 1})
        .rows
    )
    assert [(row["dice"], row["raw_dice"]) for row in rows] == [(1, 1), (1, 4 / 12)]


@pytest.mark.parametrize("name", [*writers.WRITERS, *writers.STACK_WRITERS])
def test_each_format_is_written_or_refused(study, name):
    write = (writers.WRITERS | writers.STACK_WRITERS)[name]
    noisy = writers.REFERENCE + make_block(np.s_[0, 11, 6], writers.SHAPE)
    write(study.predictions / "a", noisy)
    write(study.references / "a", writers.REFERENCE)
    inputs = {path: path.read_bytes() for path in study.predictions.rglob("*") if path.is_file()}
    result = segeval.apply(study.predictions, KEEP_LARGEST, study.out)
    assert all(path.read_bytes() == content for path, content in inputs.items())
    if name in ("seg", "labelmap-seg", "rtstruct") or "slice" in write.__name__:
        assert not result["complete"] and "a" in result["findings"][0]["case"]
        return
    assert result["complete"], result
    assert [row["dice"] for row in segeval.run(study.out, study.references).rows] == [1, 1]
    assert {path.name for path in study.out.glob("a*")} & {
        path.name for path in study.predictions.iterdir()
    }


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB"])
@pytest.mark.parametrize("extension", [".png", ".tif"])
def test_rasters_keep_their_values(study, mode, extension):
    def make_image(mask):
        image = PIL.Image.fromarray(mask * np.uint8(1 if mode == "P" else 255))
        if mode == "P":
            image.putpalette([0, 0, 0, 200, 10, 10])
        return image.convert(mode)

    make_image(CUBE[..., 3] | ISLAND[..., 11]).save(study.predictions / f"a{extension}")
    colours = {"prediction": {"colours": "exact"}} if mode == "RGB" else {}
    assert segeval.apply(study.predictions, KEEP_LARGEST | colours, study.out)["complete"]
    written = PIL.Image.open(study.out / f"a{extension}").convert("RGB")
    assert (np.array(written) == np.array(make_image(CUBE[..., 3]).convert("RGB"))).all()


def test_nifti_header_and_numpy_layout_are_kept(study):
    image = nib.Nifti1Image((CUBE | ISLAND).astype(np.int16) * 300, writers.AFFINE)
    image.header["descrip"] = b"fold 3"
    nib.save(image, study.predictions / "a.nii.gz")
    assert segeval.apply(study.predictions, KEEP_LARGEST, study.out)["complete"]
    assert (
        nib.load(study.out / "a.nii.gz").header == nib.load(study.predictions / "a.nii.gz").header
    )
    assert (load_array(study.out / "a.nii.gz") == CUBE.astype(int) * 300).all()
    np.save("b.npy", (CUBE_SHIFTED_X | ISLAND)[1:])
    np.savez("c.npz", segs=(CUBE_SHIFTED_X | ISLAND)[1:], spacing=[1, 2, 3])
    for name in ("b.npy", "c.npz"):
        assert segeval.apply(name, KEEP_LARGEST, study.out)["complete"]
    assert (np.load(study.out / "b.npy") == CUBE_SHIFTED_X[1:]).all()
    assert (np.load(study.out / "c.npz")["segs"] == CUBE_SHIFTED_X[1:]).all()


@pytest.mark.parametrize("method", ["majority", "mean"])
def test_ensembles_equal_numpy(tmp_path, method):
    probabilities = (
        np.random.default_rng(0).dirichlet(np.ones(3), (3, 50, 40, 41)).astype(np.float32)
    )
    for index, values in enumerate(probabilities):
        save_nifti(tmp_path / f"m{index}/a.nii.gz", values.argmax(axis=-1).astype(np.uint8))
        np.savez(tmp_path / f"m{index}/a.npz", probabilities=np.ascontiguousarray(values.T))
    protocol = {"ensemble": {"method": method}, "prediction": {"kind": "probabilities"}}
    assert segeval.apply({name: name for name in ("m0", "m1", "m2")}, protocol, "out")["complete"]
    votes = probabilities.argmax(axis=-1)
    majority = sum(label * ((votes == label).sum(axis=0) > 1) for label in (1, 2))
    expected = (
        majority
        if method == "majority"
        else probabilities.mean(axis=0, dtype=float).argmax(axis=-1)
    )
    assert (load_array("out/a.nii.gz") == expected).all()


def test_thresholds_by_structure(study):
    values = np.random.default_rng(0).dirichlet(np.ones(3), CUBE.shape).astype(np.float32)
    study.add(values, CUBE + 2 * ISLAND)
    structures = {"a": {"reference": 1, "postprocess": {"threshold": 0.3}}, "b": 2}
    protocol = {"structures": structures, "prediction": {"kind": "probabilities"}}
    assert segeval.apply(study.predictions, protocol, study.out)["complete"]
    is_second = values.argmax(axis=-1) == 2
    assert (
        load_array(study.out / "a.nii.gz") == np.where(is_second, 2, values[..., 1] > 0.3)
    ).all()
    expected = score_without_raw(*study.directories, protocol)
    assert (
        score_without_raw(study.out, study.references, {"structures": {"a": 1, "b": 2}}) == expected
    )


def test_resume_and_bad_files(study):
    for name in "abcd":
        study.add(CUBE | ISLAND, None, name)
    assert segeval.apply(study.predictions, KEEP_LARGEST, study.out)["written"] == list("abcd")
    study.add(CUBE_SHIFTED_X, None, "b")
    (study.predictions / "c.nii.gz").write_bytes(b"damaged")
    (study.out / "d.nii.gz").write_bytes(b"edited")
    result = segeval.apply(study.predictions, KEEP_LARGEST, study.out, jobs=2)
    assert (result["resumed"], result["written"]) == (["a"], ["b"])
    assert [finding["case"] for finding in result["findings"]] == ["c", "d"]
    assert (
        not (study.out / "c.nii.gz").exists() and (study.out / "d.nii.gz").read_bytes() == b"edited"
    )
    arguments = "apply", study.predictions, "--set", "postprocess.keep_largest=2", "--out"
    assert run_cli(*arguments, study.out).code == 3
    assert (load_array(study.out / "a.nii.gz") == CUBE | ISLAND).all()
    for out in (study.predictions, study.root):
        assert run_cli(*arguments, out).code == 2


def test_models_must_fit_the_ensemble(study):
    study.add(CUBE, CUBE_SHIFTED_X)
    both = {"a": study.predictions, "b": study.references}
    segeval.apply(both, {"ensemble": {"models": ["b"]}}, study.out)
    assert (load_array(study.out / "a.nii.gz") == CUBE_SHIFTED_X).all()
    for models, ensemble in (
        (both, {}),
        (both, {"models": ["c"]}),
        (study.predictions, {"method": "majority"}),
    ):
        with pytest.raises(segeval.UsageError):
            segeval.apply(models, {"ensemble": ensemble}, study.out)
    with pytest.raises(segeval.UsageError, match="same labels"):
        segeval.apply(
            study.predictions,
            {"structures": {"a": {"reference": 1, **KEEP_LARGEST}, "b": 1}},
            study.out,
        )
    with pytest.raises(segeval.UsageError, match="segeval apply"):
        study.run(ensemble={"method": "majority"})


@pytest.mark.parametrize(
    ("subdirectory", "expected_cases"), [("", "ab"), ("model", "ab"), ("model/fold_1", "b")]
)
def test_nnunet_folds_are_written_into_one_directory(study, subdirectory, expected_cases):
    for index, name in enumerate("ab"):
        (directory := study.predictions / f"model/fold_{index}/validation").mkdir(parents=True)
        save_nifti(directory / f"{name}.nii.gz", CUBE | ISLAND)
    (study.predictions / "model/fold_2").mkdir()
    (study.predictions / "model/dataset.json").write_text("{}")
    result = segeval.apply(study.predictions / subdirectory, KEEP_LARGEST, study.out)
    assert result["written"] == list(expected_cases)
    for name in expected_cases:
        assert (load_array(study.out / f"{name}.nii.gz") == CUBE).all()


@pytest.mark.parametrize(
    ("second_fold", "message"), [("x/fold_1", "both claim case 'a'"), ("y/fold_0", "2 trained")]
)
def test_ambiguous_nnunet_directories_are_refused(study, second_fold, message):
    for fold in ("x/fold_0", second_fold):
        (directory := study.predictions / fold / "validation").mkdir(parents=True)
        save_nifti(directory / "a.nii.gz", CUBE)
    with pytest.raises(segeval.UsageError, match=message):
        segeval.apply(study.predictions, KEEP_LARGEST, study.out)


def test_changed_cases_are_counted(study):
    study.add(CUBE | ISLAND, None, "a").add(CUBE, None, "b")
    assert segeval.apply(study.predictions, KEEP_LARGEST, study.out)["changed"] == ["a"]
    absent_label = "structures={liver: {reference: 7, postprocess: {keep_largest: 1}}}"
    result = run_cli("apply", study.predictions, "--set", absent_label, "--out", study.out)
    assert "Wrote 2 cases" in result.out and "Changed by post-processing: 0." in result.out


def test_an_output_file_name_is_refused(study):
    study.add(CUBE, None)
    with pytest.raises(segeval.UsageError, match="is a file name"):
        segeval.apply(study.predictions / "a.nii.gz", KEEP_LARGEST, study.root / "mask.nii.gz")
    assert not (study.root / "mask.nii.gz").exists()


def test_tiff_resolution_tags_are_kept(study):
    pixels = (CUBE | ISLAND).astype(np.uint8)
    tifffile.imwrite(
        study.predictions / "a.tif", pixels, resolution=(12.5, 20), resolutionunit="CENTIMETER"
    )
    assert segeval.apply(study.predictions, KEEP_LARGEST, study.out)["complete"]
    with tifffile.TiffFile(study.out / "a.tif") as written:
        assert written.pages.first.resolution == (12.5, 20)
        assert written.pages.first.resolutionunit == tifffile.RESUNIT.CENTIMETER


def test_case_directories_are_read_as_in_run(study):
    for name in "ab":
        (study.predictions / name).mkdir()
        save_nifti(study.predictions / name / "pred.nii.gz", CUBE | ISLAND)
    protocol = {"structures": {"liver": {"reference": 1, **KEEP_LARGEST}}}
    assert segeval.apply(study.predictions, protocol, study.out)["changed"] == ["a", "b"]
    assert (load_array(study.out / "a" / "pred.nii.gz") == CUBE).all()
    with pytest.raises(segeval.UsageError, match="directory outside"):
        segeval.apply(study.predictions, protocol, study.predictions / "masks")


def test_an_output_inside_a_flat_directory_resumes(study):
    study.add(CUBE | ISLAND, None)
    arguments = study.predictions, KEEP_LARGEST, study.predictions / "masks"
    assert segeval.apply(*arguments)["written"] == ["a"]
    result = segeval.apply(*arguments)
    assert (result["complete"], result["written"], result["resumed"]) == (True, [], ["a"])
