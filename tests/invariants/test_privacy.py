"""Tests that shareable outputs contain no absolute path and no manifest value except subgroups."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segeval
from segeval.aggregation.subgroups import list_subgroup_columns
from segeval.findings import Finding
from segeval.storage.locations import Locations, redact_findings
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    Study,
    make_results,
    posix_only,
    run_cli,
    save_nifti,
    write_manifest,
)

pytestmark = pytest.mark.usefixtures("blank_charts")

PRIVATE_DIRECTORY = "private_home"
PRIVATE_COLUMNS = {
    "patient": [f"MRN-77{index // 2}" for index in range(8)],
    "born": [f"1961-03-1{index}" for index in range(8)],
    "doctor": [f"Dr-Q{index % 3}" for index in range(8)],
}


@pytest.fixture
def faulty_study(tmp_path):
    """A cohort with a finding of each kind that names a file."""
    study = Study(tmp_path / PRIVATE_DIRECTORY / "project")
    for case in range(8):
        study.add(CUBE_SHIFTED_X if case else None, CUBE, f"c{case}")
    study.add(CUBE, None, "stray")
    (study.predictions / "c1.nii.gz").write_bytes(b"damaged")
    (study.references / "c2.nii.gz").write_bytes(b"damaged")
    (study.root / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1}}')
    return study


@pytest.mark.parametrize("path_style", ["absolute", "upwards", "listed"])
def test_shared_files_omit_paths_and_private_values(
    faulty_study, tmp_path, monkeypatch, path_style
):
    columns, directories = (
        {**PRIVATE_COLUMNS, "site": ["north", "south"] * 4},
        faulty_study.directories,
    )
    if path_style == "upwards":
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path / "elsewhere")
        directories = [
            Path("..", PRIVATE_DIRECTORY, "project", directory.name) for directory in directories
        ]
    shared_directory = tmp_path / "shared"
    manifest_options = ["--manifest", write_manifest(faulty_study.root / "m.csv", **columns)]
    run_cli(
        "agreement",
        *directories[::-1],
        *manifest_options,
        "--model",
        directories[0],
        "--out",
        shared_directory / "raters",
        "--report",
    )
    if path_style == "listed":
        files = [faulty_study.predictions / f"MRN-77{index}.nii.gz" for index in range(8)]
        for case, file in enumerate(files[1:], start=1):
            (faulty_study.predictions / f"c{case}.nii.gz").rename(file)
        write_manifest(faulty_study.root / "m.csv", **columns, prediction=files)
    config = faulty_study.write_config("gates: [{metric: dice, min: 0.9}]")
    gate_options = [
        "--junit",
        shared_directory / "gates.xml",
        "--markdown",
        shared_directory / "gates.md",
    ]
    result = run_cli(
        "run",
        *directories,
        *manifest_options,
        "--config",
        config,
        "--out",
        shared_directory / "run",
        "--report",
        *gate_options,
    )
    model_arguments = [f"x={shared_directory / 'run'}", f"y={shared_directory / 'run'}"]
    assert (
        result.code,
        run_cli("compare", *model_arguments, "--out", shared_directory / "xy", "--report").code,
    ) == (
        3,
        3,
    )

    files = [
        path
        for path in shared_directory.rglob("*.*")
        if path.is_file() and ".segeval" not in path.parts
    ]
    assert sum(path.name == "report.html" for path in files) == 3
    for path in files:
        text = path.read_bytes().decode(errors="replace")
        secrets = [] if path.name == "cases.csv" else ["MRN-77", "1961-03", "Dr-Q"]
        assert [
            word for word in (PRIVATE_DIRECTORY, tmp_path.name, *secrets) if word in text
        ] == [], path
    assert "north" in (shared_directory / "run/report.html").read_text("utf-8")
    assert "1961-03" in (shared_directory / "run/cases.csv").read_text("utf-8")
    assert PRIVATE_DIRECTORY in result.err  # terminal output is not redacted


@given(st.integers(1, 120), st.integers(1, 3), st.integers(1, 60), st.booleans())
def test_subgroup_column_selection(patient_count, visit_count, value_count, is_named):
    cases = np.arange(patient_count * visit_count)
    results = make_results(cases * 0.0, cases // visit_count, aggregate={"bootstrap_draws": 100})
    cells = [str(case % value_count) for case in cases]
    results.table.case_columns.update(fold=cells, site=cells)
    protocol = segeval.load_protocol({"aggregate": {"subgroups": ["site"] if is_named else []}})
    is_coarse = len(set(cells)) <= 50
    expected = ["fold", "site"] if is_named or is_coarse else ["fold"]
    assert list_subgroup_columns(results.table, protocol) == expected


def test_report_finds_inputs_after_chdir_and_move(tmp_path, monkeypatch):
    def has_thumbnails(results):
        page = segeval.write_report(results, out=tmp_path / "page.html")
        return "data:image/webp" in page.read_text("utf-8")

    study = Study(tmp_path / "project").add(CUBE_SHIFTED_X, CUBE)
    monkeypatch.chdir(study.root)
    run_cli("run", "preds", "refs", "--out", "out")
    monkeypatch.chdir(tmp_path)
    assert has_thumbnails(study.out)
    moved_root = shutil.move(study.root, tmp_path / "moved")
    shutil.rmtree(moved_root / "out/.segeval")
    assert has_thumbnails(moved_root / "out")
    shutil.rmtree(moved_root / "preds")
    assert not has_thumbnails(moved_root / "out")


def test_listed_file_sidecar_path_is_redacted(study):
    listed_path = save_nifti(study.add(None, CUBE, "c0").root / "archive/Smith/pred.nii.gz", CUBE)
    listed_path.with_name("pred.npz").write_bytes(b"damaged")
    manifest = write_manifest("m.csv", prediction=["archive/Smith/pred.nii.gz"])
    results = segeval.run(
        *study.directories, {"prediction": {"kind": "probabilities"}}, manifest=manifest
    )
    assert not results.complete and "Smith" not in results.summary_json()


def read_shared_text(path):
    if path.suffix != ".xlsx":
        return path.read_bytes().decode(errors="replace")
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist())


def test_unnamed_manifest_columns_are_not_shared(study):
    """Two cases per patient and no `patient` column, so every column has few distinct values."""
    patient_indices = [index // 2 for index in range(20)]
    private_columns = {
        "Full Name": [f"Surname{index}" for index in patient_indices],
        "Record": [f"880{index}4417" for index in patient_indices],
        "Born": [f"1958-07-1{index}" for index in patient_indices],
        "Postcode": [7310 + 20 * index for index in patient_indices],
    }
    ages = [f"{41 + 3 * (index % 4)}.0625" for index in patient_indices]
    for index in range(20):
        study.add(CUBE_SHIFTED_X, CUBE, f"c{index}")
    manifest = write_manifest("m.csv", **private_columns, Age=ages, Site=["north", "south"] * 10)
    common_options = ["--manifest", manifest, "--set", "metrics=[dice]"]
    outputs = ["--workbook", "--junit", "shared/gates.xml", "--markdown", "shared/gates.md"]
    gates = ["--set", "gates=[{metric: dice, min: 0.9}]"]
    inputs = ["--input", study.predictions, "--references", study.references]
    commands = [
        [
            "run",
            *study.directories,
            *common_options,
            *gates,
            *outputs,
            "--out",
            "shared/run",
            "--report",
        ],
        ["compare", "a=shared/run", "b=shared/run", "--out", "shared/compare"],
        [
            "agreement",
            *study.directories,
            *common_options,
            "--no-consensus",
            "--out",
            "shared/agreement",
        ],
        ["challenge", *inputs, *common_options, "--out", "shared/challenge"],
    ]
    assert [run_cli(*command).code for command in commands] == [4, 0, 0, 0]
    secrets = {*ages, *(cell for cells in list(private_columns.values())[:3] for cell in cells)}
    for path in Path("shared").rglob("*.*"):
        if path.is_file() and path.name != "cases.csv" and ".segeval" not in path.parts:
            text = read_shared_text(path)
            assert [secret for secret in secrets if secret in text] == [], path
    summary = json.loads(Path("shared/run/summary.json").read_bytes())
    assert list(summary["groups"]) == ["age", "site"]
    assert list(summary["protocol"]["aggregate"]["bins"]) == ["age"]
    assert "north" in read_shared_text(Path("shared/run/results.xlsx"))
    named_results = segeval.run(
        *study.directories, {"aggregate": {"subgroups": "born"}}, manifest=manifest
    )
    assert set(named_results.statistics.groups["born"]) == set(private_columns["Born"])


@pytest.mark.parametrize(
    ("cells", "is_subgroup"),
    [
        (["40-49", "90+"], True),
        (["child", "adult"], True),
        (["047Y", "063Y"], False),
        (["47", ">89"], False),
        (["47", "47"], False),
    ],
)
def test_unbinned_age_is_subgroup_only_as_ranges(cohort, cells, is_subgroup):
    manifest = write_manifest("m.csv", age=cells * 4)
    results = segeval.run(*cohort.directories, {"metrics": ["dice"]}, manifest=manifest)
    assert bool(results.statistics.groups) == is_subgroup


@posix_only
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/jo doe/study/refs/a/liver.nii is empty", "refs/a/liver.nii is empty"),
        ("Names from jo doe/study/refs/labels.txt.", "Names from refs/labels.txt."),
        ("Names from jo doe/study/dataset.json.", "Names from dataset.json."),
        ("/home/jo doe/study/refs_old/trial/a.nii", "a.nii"),
        ("/home/jo doe/other/w.csv and data/preds/a.nii", "w.csv and data/preds/a.nii"),
        ("No such file: '/mnt/St. Mary, 2020/w.csv'", "No such file: 'w.csv'"),
        ("cannot open /mnt/Jo O'Neil/w.csv, sorry", "cannot open w.csv, sorry"),
        (r"path=C:\Users\Jo Doe\w.csv", "path=w.csv"),
        (r"No such file: '\\\\server\\jo\\w.csv'", "No such file: 'w.csv'"),
        ("[~/jo/w.csv, ../../jo/v.csv]", "[w.csv, v.csv]"),
        ("failed (m.py, line 3: open(join(sep, 'jo')))", "failed (m.py, line 3)"),
        ("tp / fp, 1/2, n/a, https://a.org/b/c", "tp / fp, 1/2, n/a, https://a.org/b/c"),
    ],
)
def test_redact_paths_in_messages(text, expected):
    assert (
        Locations("/home", "data/preds", "/home/jo doe/study/refs").redact_paths(text) == expected
    )


DIRECTORY_NAMES = st.lists(st.from_regex(r"Q[a-z0-9_-]{0,4}( Q[a-z]{1,3})?", fullmatch=True))


@posix_only
@given(DIRECTORY_NAMES, DIRECTORY_NAMES, st.integers(0, 5), st.sampled_from(["", "'", '"']))
def test_redaction_removes_all_directory_names(input_parts, other_parts, depth, quote):
    parent, working_directory = Path("/", *input_parts), Path("/", *input_parts[:depth])
    locations = Locations(str(working_directory), str(parent / "preds"), str(parent / "refs"))
    table_path, other_path = (
        parent / "refs/labels.txt",
        Path(working_directory, *other_parts, "w.csv"),
    )
    for path in (table_path, table_path.relative_to(working_directory)):
        text = locations.redact_paths(f"{path} differs from {quote}{other_path}{quote}.")
        assert text == f"refs/labels.txt differs from {quote}w.csv{quote}."
    (finding,) = redact_findings([Finding("error", "bad_input", f"{other_path} is empty")], None)
    assert finding.message == "w.csv is empty"


def test_plugin_error_path_is_redacted(cohort):
    Path("weights.py").write_text(
        "import segeval\n"
        "@segeval.metric(better='higher', range=(0, 1))\n"
        "def weighted(pair):\n"
        "    open('/no_such_home/trial 7/weights.csv')\n"
    )
    result = cohort.run_cli("--plugin", "weights.py", "--set", "metrics=[weighted]", "--workbook")
    assert "no_such_home" in result.err
    for name in ("summary.json", "results.xlsx"):
        text = read_shared_text(cohort.out / name)
        assert "weights.csv" in text and "no_such_home" not in text and "trial 7" not in text
