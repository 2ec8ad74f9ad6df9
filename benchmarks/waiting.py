"""Time complete commands, start-up included: python benchmarks/waiting.py TINY CT...

Each argument is a data set as for speed.py.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from command import SEGEVAL, measure_best_of_three, measure_command, repeat_cases
from speed import list_pairs, print_heading, print_row

SIDES = "prediction", "reference"


def write_transformed(paths, directory, transform):
    directory.mkdir(parents=True)
    for path in paths:
        image = nib.load(path)
        nib.save(
            nib.Nifti1Image(transform(np.asarray(image.dataobj)), image.affine),
            directory / path.name,
        )
    return directory


def time_run(temp_directory, *sides, cache=None):
    """Return the minimum seconds of 3 runs into new directories, with a cold cache unless `cache` is set."""

    def build_command():
        out = Path(tempfile.mkdtemp(dir=temp_directory))
        return [*SEGEVAL, "run", *sides, "--quiet", "--out", out, "--cache-dir", cache or out / "c"]

    return measure_best_of_three(build_command)[0]


def main(temp_directory, tiny_dataset, *ct_datasets):
    print_heading(["Command", "Cold cache", "Warm", "exacta", "Speed-up"])
    for source, count in ((tiny_dataset, 3000), *((ct, 70) for ct in ct_datasets)):
        data = repeat_cases(str(source), count, temp_directory / "cohort")
        sides = [data / side for side in SIDES]
        for number, path in enumerate(sides[1].iterdir()):  # give each copy a distinct cache key
            with path.open("r+b") as stream:
                stream.seek(4)  # the gzip header's modification time
                stream.write(number.to_bytes(4))
        cold = time_run(temp_directory, *sides)
        warm = time_run(temp_directory, *sides, cache=temp_directory / "warm")
        peer = [sys.executable, Path(__file__).with_name("command.py"), data, "--exacta-only"]
        exacta_seconds = measure_command(peer, OMP_NUM_THREADS="1")[0]
        times = (f"{seconds:.2f}" for seconds in (cold, warm, exacta_seconds))
        print_row(
            [
                f"{count} of {Path(source).name}",
                *times,
                f"{exacta_seconds / cold:.1f}×, {exacta_seconds / warm:.1f}×",
            ]
        )
        shutil.rmtree(data)
    print(f"One CT pair: {time_run(temp_directory, *list_pairs(ct_datasets[0])[0]):.2f} s")
    for source in ct_datasets:
        data = repeat_cases(str(source), 10, Path(tempfile.mkdtemp(dir=temp_directory)))
        files = sorted((data / "prediction").iterdir())
        models = [
            write_transformed(
                files, data / f"epoch_{n}", lambda labels, n=n: np.roll(labels, n % 2, n % 3)
            )
            for n in range(9)
        ]
        combined_seconds = time_run(temp_directory, *models, data / "reference")
        separate_seconds = sum(
            time_run(temp_directory, model, data / "reference", cache=data / "warm")
            for model in models
        )
        print(
            f"Nine models of {Path(source).name}: {combined_seconds:.2f} s, against "
            f"{separate_seconds:.2f} s apart"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory), *sys.argv[1:])
