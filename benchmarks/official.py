"""Run the official evaluators beside segeval: python benchmarks/official.py CODE [NAME ...]

CODE is a directory with a clone of each repository that docs/challenges.md lists. This rewrites
tests/recorded/ and prints the largest difference. With --seeds N it tries N further random cohorts,
and with --real the public data, for which it also prints both times on one core.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import nibabel as nib
import numpy as np
from official_challenges import EVALUATORS, compute_kits23_ranks
from official_tools import compute_tool_values
from scipy import ndimage
from speed import use_one_core

import segeval
from tests.support.challenge_cases import (
    COHORT_SPECS,
    RECORDED_DIRECTORY,
    compute_differences,
    make_detection_map,
    make_lesion_example,
    run_segeval,
    save_case,
    write_cohort,
)
from tests.support.helpers import PUBLIC_DATA


def to_json_value(value):
    """Convert nested `value` to string keys and floats rounded to 9 decimals, with None for NaN."""
    if isinstance(value, dict):
        return {str(key): to_json_value(entry) for key, entry in value.items()}
    return None if np.isnan(number := float(value)) else round(number, 9)


def write_recorded(name, values):
    """Write `values` to tests/recorded/`name`.json with one line per key, for readable diffs."""
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in values.items()]
    RECORDED_DIRECTORY.mkdir(exist_ok=True)
    (RECORDED_DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run_official(name, code, directory):
    """Return the official evaluator `name`'s values for the cohort in `directory`, as JSON data."""
    files = sorted((directory / "reference").iterdir())
    cases = {
        path.name.split(".")[0]: (directory / "prediction" / path.name, path) for path in files
    }
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return to_json_value(EVALUATORS[name](code, cases))


def compare_with_official(name, code_directory, directory, run_label):
    """Print the largest difference from the official evaluator `name`, and return its values."""

    def time_call(call, *arguments):
        start = time.perf_counter()
        return call(*arguments), time.perf_counter() - start

    official, official_seconds = time_call(run_official, name, code_directory, directory)
    sides = directory / "prediction", directory / "reference"
    if name == "synapse":
        *_, tool = segeval.explain(*sides, {"structures": "1-8"})["tools"]
        deltas = {m: v - tool["values"][m] for m, v in official["cohort"]["macro"].items()}
        segeval_seconds = np.nan
    else:
        run_segeval(name, *sides)  # loads the kernels
        results, segeval_seconds = time_call(run_segeval, name, *sides)
        deltas = compute_differences(results, official)
    worst_key = max(deltas, key=lambda key: abs(deltas[key]))
    location = f" at {worst_key}" if abs(deltas[worst_key]) > 1e-6 else ""
    times = (
        f"; {official_seconds:.2f} s against {segeval_seconds:.3f} s, "
        f"{official_seconds / segeval_seconds:.0f}×"
        if run_label == "real"
        else ""
    )
    print(
        f"{name}, {run_label}: {len(deltas)} values, at most {abs(deltas[worst_key]):.1e} "
        f"apart{location}{times}",
        flush=True,
    )
    return official


def write_public_cohort(name, directory):
    """Write the public data most similar to challenge `name`, remapped to that challenge's labels."""

    def read_label_map(path):
        image = nib.load(path)
        return np.asarray(image.dataobj).astype(np.uint8), image.header.get_zooms()

    spec, rng = COHORT_SPECS[name], np.random.default_rng(0)
    source = (
        "prostate-lesions"
        if "picai" in name
        else "small-ct"
        if len(spec.labels) > 4
        else "brain-tumour"
    )
    source = {
        "isles": "ms-lesions",
        "autop": "ms-lesions",
        "wmh17": "ms-lesions",
        "total": "small-ct",
    }.get(name[:5], source)
    references = sorted(
        next(
            p for p in (PUBLIC_DATA / source / "reference", PUBLIC_DATA / source) if p.is_dir()
        ).glob("*.nii*")
    )
    for path in references[: 24 if "picai" in name else 2]:
        reference, spacing = read_label_map(path)
        prediction_paths = sorted(
            p
            for p in (PUBLIC_DATA / source).rglob(path.name)
            if p.parent.name not in ("reference", "image") and p != path
        )
        prediction = (
            read_label_map(prediction_paths[0])[0]
            if prediction_paths
            else np.roll(ndimage.binary_opening(reference), 1, 0).view(np.uint8)
        )
        if "picai" in name:
            prediction = make_detection_map(rng, prediction)
            prediction = (
                ndimage.gaussian_filter(prediction, (2, 2, 0.3))
                if "softmax" in name
                else prediction
            )
        elif name != "totalsegmentator":
            present_labels = np.unique([reference, prediction])[1:]
            label_lookup = np.zeros(256, np.uint8)
            label_lookup[present_labels] = np.resize(spec.labels, len(present_labels))
            prediction, reference = label_lookup[prediction], label_lookup[reference]
        reference = reference.astype(np.float32 if name == "wmh17" else np.uint8)
        spacing = spec.spacings[0] if len(spec.spacings) == 1 else spacing
        save_case(directory, path.name.split(".")[0], prediction, reference, spacing)


def record_examples(code, directory):
    """Write tests/recorded/examples.json: other tools' values on the tests' worked examples."""
    save_case(directory, "a", *make_lesion_example(), (1, 1, 1))
    names = ["brats2023-gli", "brats2023-met", "brats2024-gli", "brats2024-met"]
    values = {name: run_official(name, code, directory)["a"]["ET"] for name in names}
    rng = np.random.default_rng(0)
    means = {f"team{n}": (rng.integers(80, 95, 6) / 100).tolist() for n in range(12)}
    with contextlib.redirect_stdout(io.StringIO()):
        ranks = {"kits23_means": means, "kits23_ranks": compute_kits23_ranks(code, means)}
    write_recorded("examples", to_json_value(compute_tool_values(code)) | values | ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("code", type=lambda text: Path(text).resolve())
    parser.add_argument("names", nargs="*", default=[*COHORT_SPECS, "examples"])
    parser.add_argument("--seeds", type=int, default=0)
    parser.add_argument("--real", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.real:
        use_one_core()
    for name in options.names:
        with tempfile.TemporaryDirectory() as temp_directory:
            directory = Path(temp_directory)
            if name == "examples":
                record_examples(options.code, directory)
            elif options.real:
                write_public_cohort(name, directory)
                compare_with_official(name, options.code, directory, "real")
            else:
                for seed in range(1 + options.seeds):
                    write_cohort(name, directory, seed)
                    official = compare_with_official(name, options.code, directory, f"seed {seed}")
                    if not seed:
                        write_recorded(name, official)


if __name__ == "__main__":
    main()
