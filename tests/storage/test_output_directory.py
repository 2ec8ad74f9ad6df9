"""Tests that segeval overwrites only unmodified files that its output manifest lists."""

import gzip
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import segeval
from segeval.storage.output_directory import OutputDirectory
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    ROOT,
    read_result_files,
    run_cli,
    save_nifti,
)

pytestmark = pytest.mark.usefixtures("blank_charts")

USER_TEXT = b"my own words\n"
MULTI_OUTPUT_CONFIG = "metrics: [dice, lesion_f1, volume_icc]\naggregate: {bootstrap_draws: 100}"


def list_visible_files(directory):
    return sorted(
        path
        for path in Path(directory).rglob("*")
        if path.is_file() and ".segeval" not in path.parts
    )


def append_user_text(path):
    content = path.read_bytes()
    path.write_bytes(content + (gzip.compress(USER_TEXT) if path.suffix == ".gz" else USER_TEXT))
    return path.read_bytes()


def contains_file_content(content, directory):
    return content in [path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()]


@pytest.fixture
def commands(study):
    """The arguments of each command that writes files, by name."""
    study.add(CUBE_SHIFTED_X, CUBE).add(CUBE_SHIFTED_Z, CUBE, "b")
    config = study.write_config(MULTI_OUTPUT_CONFIG)
    assert study.run_cli("--config", config).code == 0
    return {
        "run": [
            "run",
            *study.directories,
            "--config",
            config,
            "--nnunet-summary",
            "--out",
            "written",
        ],
        "compare": ["compare", f"x={study.out}", f"y={study.out}", "--out", "written"],
        "agreement": ["agreement", *study.directories, "--out", "written"],
        "maps": ["report", study.out, "--maps", "a"],
        "report": ["report", study.out, "--pictures", "0"],
    }


@pytest.mark.parametrize("command_name", ["run", "compare", "agreement", "maps", "report"])
def test_edited_and_copied_outputs_are_kept(commands, command_name):
    inputs = set(list_visible_files("."))

    def list_outputs():
        return [
            path
            for path in list_visible_files(".")
            if path not in inputs and path.parts[0] != "cache"
        ]

    assert run_cli(*commands[command_name]).code == 0
    paths = list_outputs()
    assert paths
    for path in paths:
        original, edited = path.read_bytes(), append_user_text(path)
        before = [file.read_bytes() for file in paths]
        result = run_cli(*commands[command_name])
        assert (result.code, path.name in result.err) == (2, True), path
        assert [file.read_bytes() for file in paths] == before and edited in before
        path.write_bytes(original)
    copies = [shutil.copy(path, path.with_name(f"copy_{path.name}")) for path in paths]
    assert run_cli(*commands[command_name]).code == 0
    assert list_outputs() == sorted([*paths, *copies])


def test_edited_figures_are_kept(commands):
    command = [*commands["report"], "--figures", "figures"]
    run_cli(*command)
    rng = np.random.default_rng(0)
    edited = append_user_text(rng.choice(list_visible_files("figures")))
    assert (run_cli(*command).code, contains_file_content(edited, "figures")) == (2, True)


def test_conflicting_file_is_reported_before_scoring(study, monkeypatch):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    append_user_text(study.out / "accuracy.csv")
    monkeypatch.setattr("segeval.api.runs.resolve_from_sample", None)
    assert "accuracy.csv" in study.run_cli().err


def test_edited_obsolete_output_is_kept(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli("--config", study.write_config(MULTI_OUTPUT_CONFIG))
    edited = append_user_text(study.out / "lesions.csv")
    assert study.run_cli().code == 0
    assert (study.out / "lesions.csv").read_bytes() == edited
    assert not (study.out / "samples.csv").exists()


def test_loaded_results_survive_directory_rewrite(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli("--config", study.write_config(MULTI_OUTPUT_CONFIG))
    expected, loaded = read_result_files(study.out), segeval.load_results(study.out)
    study.add(CUBE, CUBE).run_cli()
    loaded.save("backup")
    assert read_result_files("backup") == expected


@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
def test_manifest_survives_git_line_ending_conversion(study):
    def run_git(*arguments):
        identity_options = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", *identity_options, *arguments], check=True, capture_output=True)

    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    run_git("init")
    run_git("add", "out")
    run_git("commit", "-m", "Add a baseline")
    run_git("clone", "--config", "core.autocrlf=true", ".", "clone")
    assert b"\r\n" in Path("clone/out/summary.json").read_bytes()
    assert sorted(path.name for path in Path("clone/out/.segeval").iterdir()) == [
        ".gitignore",
        "record",
    ]
    gate_config = study.write_config("gates: [{metric: dice, max_worsening: 0}]")
    assert study.run_cli("--config", gate_config, "--baseline", "clone/out").code == 0
    assert run_cli("run", *study.directories, "--out", "clone/out").code == 0
    assert not Path("clone/out/kept").exists()


class SimulatedKill(BaseException):
    pass


def test_run_recovers_from_kill_at_any_write_step(study, monkeypatch):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    record_digest, replace = OutputDirectory._record_digest, Path.replace
    for last_step in range(1, 100):
        steps = iter(range(last_step - 1))

        def kill_after_steps(function, steps=steps):
            def run_step(*arguments):
                if next(steps, None) is None:
                    raise SimulatedKill
                return function(*arguments)

            return run_step

        study.add(np.roll(CUBE, 1 + last_step % 3, axis=0), CUBE)
        with monkeypatch.context() as patch:
            patch.setattr(OutputDirectory, "_record_digest", kill_after_steps(record_digest))
            patch.setattr(Path, "replace", kill_after_steps(replace))
            try:
                segeval.run(*study.directories, out=study.out, cache=False)
                break
            except SimulatedKill:
                pass
        study.add(CUBE, CUBE)
        assert study.run_cli().code == 0
        assert not (study.out / "kept").exists()
    assert 10 < last_step < 99


def test_directory_without_manifest_is_backed_up(study):
    shutil.copytree(ROOT / "tests/stored/version-1/results", study.out)
    append_user_text(study.out / "lesions.csv")
    (study.out / "notes.txt").write_bytes(USER_TEXT)
    before = read_result_files(study.out)
    for _ in range(2):
        assert study.add(CUBE_SHIFTED_X, CUBE).run_cli().code == 0
        assert read_result_files(study.out / "kept") | {"notes.txt": USER_TEXT} == before
    assert not (study.out / "kept-2").exists()


def test_manifest_cannot_delete_outside_its_directory(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    outside_path = save_nifti(study.root / "mine.nii.gz", CUBE)
    (map_file, _) = segeval.error_maps(study.out, "a", study.out / "maps")
    shutil.copy(map_file, outside_path)
    manifest = study.out / ".segeval" / "record"
    manifest.write_text(
        manifest.read_text().replace(f"maps/{map_file.name}", "maps/../../mine.nii.gz")
    )
    study.run_cli()
    assert outside_path.exists()
