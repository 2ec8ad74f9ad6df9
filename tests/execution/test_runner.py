"""Tests of the reference cache, the kernel cache and the determinism of a run."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import segeval
from segeval.execution.cache import ReferenceCache
from segeval.metrics import pair
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    SAMPLES,
    run_cli,
    run_subprocess,
)

SAMPLE_DIRECTORIES = SAMPLES / "model_a", SAMPLES / "references"


def list_cache_entries():
    return sorted(ReferenceCache.from_directory(None).list_entries())


def test_output_is_independent_of_workers_and_cache(tmp_path):
    options = [["--no-cache", "--jobs", 1], ["--jobs", 2], ["--jobs", 2], ["--jobs", 1]]
    with ThreadPoolExecutor(2) as pool:  # overlapping runs share the cache
        codes = pool.map(
            lambda index: (
                run_subprocess(
                    "run", *SAMPLE_DIRECTORIES, "--out", index, *options[index]
                ).returncode
            ),
            range(4),
        )
    assert list(codes) == [0] * 4
    assert len({(tmp_path / str(index) / "cases.csv").read_bytes() for index in range(4)}) == 1
    assert len(list_cache_entries()) == 6


def test_cached_reference_is_not_recomputed(study, monkeypatch):
    expected = study.add(CUBE_SHIFTED_X, CUBE).row()
    find_borders = mock.Mock(wraps=pair.find_borders)
    monkeypatch.setattr(pair, "find_borders", find_borders)
    monkeypatch.setattr("segeval.scoring.reader.choose_spacing", None)
    assert study.row() == expected
    assert find_borders.call_count == 1  # the prediction's


def test_cache_key_covers_content_and_protocol(study):
    study.add(CUBE_SHIFTED_X, CUBE).run()
    path = study.references / "a.nii.gz"
    original_stat = path.stat()
    study.add(None, CUBE_SHIFTED_X | 9 * (CUBE & ~CUBE_SHIFTED_X))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    for protocol in ({}, {"ignore_label": 9}, {"geometry": {"spacing": [1, 2, 3]}}):
        uncached = segeval.run(*study.directories, protocol, cache=False)
        assert study.run(**protocol).rows == uncached.rows


def test_damaged_cache_does_not_change_results(study):
    expected = study.add(CUBE_SHIFTED_X, CUBE).add(CUBE_SHIFTED_X, CUBE_SHIFTED_Z, "b").run().rows
    first, second = list_cache_entries()
    entry_bytes = first.read_bytes()
    flipped = entry_bytes[:-60] + bytes([entry_bytes[-60] ^ 1]) + entry_bytes[-59:]
    for content in (b"", entry_bytes[:100], flipped, second.read_bytes()):
        first.write_bytes(content)
        assert study.run().rows == expected


def test_unusable_cache_does_not_change_results(study):
    (study.root / "file").touch()
    results = segeval.run(
        *study.add(CUBE_SHIFTED_X, CUBE).directories, cache_dir=study.root / "file" / "below"
    )
    assert results.rows[0]["dice"] == 0.75


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_cache_permissions_are_private(study):
    study.add(CUBE_SHIFTED_X, CUBE).run()
    (entry,) = list_cache_entries()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, entry.parent)] == [0o600, 0o700]
    entry.parent.chmod(0o777)
    assert ReferenceCache.from_directory(None).load(entry.stem, segeval.load_protocol()) is None


def test_cache_prunes_oldest_and_clears_only_entries(study):
    study.add(CUBE_SHIFTED_X, CUBE).add(CUBE_SHIFTED_X, CUBE_SHIFTED_Z, "b").run()
    old, new = list_cache_entries()
    os.utime(old, (1, 1))
    ReferenceCache.from_directory(None).prune(max_bytes=new.stat().st_size)
    assert list_cache_entries() == [new]
    (new.parent / "notes.txt").touch()
    assert "1 reference" in run_cli("cache", "info").out
    run_cli("cache", "clear")
    assert [path.name for path in new.parent.iterdir()] == ["notes.txt"]


def test_damaged_kernel_cache_is_recompiled(tmp_path):
    def run_kernel():
        script = (
            "import logging; logging.basicConfig(level='INFO'); from segeval.masks.mask import Mask;"
            "print(Mask.from_box((0, 0, 0), (2, 3, 4)).count)"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": "kernels", "NUMBA_BOUNDSCHECK": "0"}
        completed = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True
        )
        return completed.stdout.strip(), b"Compiling" in completed.stderr

    assert [run_kernel(), run_kernel()] == [(b"24", True), (b"24", False)]
    (machine_code_path,) = tmp_path.glob("kernels/*/*.nbc")
    machine_code_path.write_bytes(
        machine_code_path.read_bytes()[:300] + bytes(200) + machine_code_path.read_bytes()[500:]
    )
    assert run_kernel() == (b"24", True)
    (checksum_path,) = tmp_path.glob("kernels/*/*.seal")
    checksum_path.unlink()
    checksum_path.mkdir()  # so that the cache can be neither checked nor repaired
    assert run_kernel() == (b"24", True)


def test_help_skips_heavy_imports():
    imported = run_subprocess("--help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert not [name for name in ("numpy", "pydantic", "numba") if name in imported]


@pytest.mark.parametrize("arguments", [["nowhere", "refs"], ["preds", "refs"], ["preds", "file"]])
def test_invalid_directories_are_rejected(study, arguments):
    shutil.copy(SAMPLES / "protocol.yaml", "file")
    study.add(None, CUBE)
    result = run_cli("run", *arguments)
    assert (result.code, arguments[0] in result.err) == (2, True)


def test_cache_is_shared_between_processes(study):
    options = ["--set", "structures=[1, 2, 3, 4]", "--cache-dir", "kept"]
    study.add(CUBE, CUBE, "too small to repay an entry").add(*[np.pad(CUBE, 30)] * 2)
    for seed in "12":
        completed = run_subprocess(
            "run", *study.directories, *options, "--out", seed, PYTHONHASHSEED=seed
        )
        assert completed.returncode == 0
    assert len(list((study.root / "kept").rglob("*.reference"))) == 1
