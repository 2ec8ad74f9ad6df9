"""Small test inputs, and helpers that run segeval on them."""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nibabel as nib
import numpy as np
import psutil
import pytest

import segeval
from segeval.cli.main import main
from segeval.io.image import Image, build_headerless_geometry
from segeval.io.labels import read_labels
from segeval.masks.encoding import iter_array_slabs
from segeval.masks.mask import Mask
from segeval.results.assembly import CohortContext, assemble_results
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import Status, build_row_columns
from segeval.scoring.scores import CaseScores, Rows

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_data"
PUBLIC_DATA = Path(os.environ.get("SEGEVAL_DATA", ROOT.parent / "shared" / "data"))


posix_only = pytest.mark.skipif(os.name == "nt", reason="it needs POSIX signals or links")


def require_dataset(name):
    """Return the path of public data set `name`, or skip the test if it is missing."""
    if not (PUBLIC_DATA / name).exists():
        pytest.skip(f"public data set {name} is not under $SEGEVAL_DATA")
    return PUBLIC_DATA / name


def make_block(index, shape=(12, 12, 12), label=1, dtype=np.uint8):
    """Return an array of `shape` that is `label` at `index` and 0 elsewhere."""
    array = np.zeros(shape, dtype)
    array[index] = label
    return array


CUBE = make_block(np.s_[2:6, 2:6, 2:6])
CUBE_SHIFTED_X = make_block(np.s_[3:7, 2:6, 2:6])
CUBE_SHIFTED_Z = make_block(np.s_[2:6, 2:6, 3:7])
EMPTY = np.zeros_like(CUBE)


def make_affine(spacing=(1, 1, 1), origin=(0, 0, 0)):
    return nib.affines.from_matvec(np.diag([*map(float, spacing), 1][:3]), origin)


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = np.eye(4) if affine is None else affine
    nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


class Study:
    """A prediction directory, a reference directory and an output path under `root`."""

    def __init__(self, root):
        self.root, self.out = root, root / "out"
        self.directories = self.predictions, self.references = root / "preds", root / "refs"
        for directory in self.directories:
            directory.mkdir(parents=True)

    def add(self, prediction, reference, name="a", spacing=(1, 1, 1)):
        """Save case `name` as NIfTI, skipping a side that is None, and return `self`."""
        for directory, array in zip(self.directories, (prediction, reference), strict=True):
            if array is not None:
                save_nifti(directory / f"{name}.nii.gz", array, make_affine(spacing))
        return self

    def run(self, **protocol):
        return segeval.run(*self.directories, protocol)

    def row(self, **protocol):
        """Run with `protocol`, and return the only result row."""
        (row,) = self.run(**protocol).rows
        return row

    def run_cli(self, *options):
        return run_cli("run", *self.directories, "--out", self.out, *options)

    def write_config(self, text):
        path = self.root / "config.yaml"
        path.write_text(text)
        return path


def run_cli(*arguments):
    """Run the CLI in this process, and return its exit `code` and captured `out` and `err`."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["segeval", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return SimpleNamespace(code=exit_info.value.code, out=stdout.getvalue(), err=stderr.getvalue())


def run_subprocess(*arguments, **environment):
    """Run `python -m segeval` with `arguments`, adding `environment` to `os.environ`."""
    command = [sys.executable, "-m", "segeval", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def join_messages(results, code):
    """Join the messages of the findings in `results` that have `code`."""
    return " ".join(finding.message for finding in results.findings if finding.code == code)


def make_segmentation(array):
    """Encode `array` with its first axis varying fastest, regardless of its memory order."""
    image = Image(build_headerless_geometry(array.shape, "mm"), lambda: iter_array_slabs(array))
    return read_labels(image, expected=range(300))


def make_mask(array):
    """Return the `Mask` of label 1 in `array`, which is empty if the label is absent."""
    return make_segmentation(array).masks.get(1, Mask())


def score_pair(prediction, reference, spacing=(1.0, 1.0, 1.0), **protocol):
    """Evaluate two in-memory arrays, and return the first structure's scores (label 1 by default)."""
    scores = segeval.evaluate(
        prediction, reference, spacing[: reference.ndim], {"structures": [1], **protocol}
    )
    return next(iter(scores.values()))


def make_surface_example():
    """Return the `(prediction, reference, spacing)` on which other tools' values were recorded."""
    i, j, k = np.indices((16, 20, 24))
    reference = 4 * (i - 7) ** 2 + (j - 9) ** 2 + (k - 11) ** 2 <= 49
    prediction = 4 * (i - 8) ** 2 + (j - 10) ** 2 + (k - 13) ** 2 <= 36
    prediction[:3, :4, :4] = True
    return prediction.astype(np.uint8), reference.astype(np.uint8), (2, 1, 0.5)


def make_results(dice, patients=None, sites=None, **protocol):
    """Build `Results` from a case × structure array `dice`, in which NaN marks an absent structure."""
    dice = np.reshape(dice, (len(dice), -1))
    names = [f"s{index}" for index in range(dice.shape[1])]
    loaded_protocol = segeval.load_protocol(
        {"structures": dict.fromkeys(names, 1), "metrics": ["dice"], **protocol}
    )
    scores, columns = {}, {}
    for index, row in enumerate(dice):
        values = np.ones((len(names), len(build_row_columns(loaded_protocol))))
        values[:, : len(loaded_protocol.metrics)] = row[:, None]
        statuses = np.where(np.isnan(row), Status.ABSENT, Status.OK).astype(np.uint8)
        scores[f"c{index:04}"] = CaseScores(rows=Rows(names, statuses, values), fingerprint="same")
        columns[f"c{index:04}"] = {} if patients is None else {"patient": str(patients[index])}
        columns[f"c{index:04}"] |= {} if sites is None else {"site": sites[index]}
    return assemble_results(
        scores, ResolvedProtocol(loaded_protocol, "mm"), CohortContext(columns=columns)
    )


def make_fault_env(effect, file):
    """Return environment variables that make fault_injection/sitecustomize.py inject a fault.

    The fault named by `effect` is triggered when `file` is opened.
    """
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent / "fault_injection", ROOT])),
        "FAULT": effect,
        "FAULT_FILE": file,
    }


def kill_process_tree(pid):
    processes = []
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for tree_process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            tree_process.kill()


def wait_until(condition, timeout=60):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_result_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def write_manifest(path, **columns):
    """Write a manifest for the cases c0, c1 and so on."""
    rows = [
        [f"c{index}", *cells] for index, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    Path(path).write_text(
        "".join(",".join(map(str, row)) + "\n" for row in [["case", *columns], *rows])
    )
    return path
