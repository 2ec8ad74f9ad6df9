"""Time the whole command, start-up included, beside exacta in a pool of processes.

    python benchmarks/command.py DATA [--cases 70] [--jobs 2]

DATA is as for speed.py. Its cases are repeated to reach --cases.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import peers
import psutil
from speed import list_pairs, print_heading, print_row

SEGEVAL = [sys.executable, "-m", "segeval"]


def measure_command(command, **environment):
    """Run `command`, and return its wall time in seconds and the largest process's peak RSS in MiB."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, env=os.environ | environment
    )
    while True:
        with suppress(psutil.Error):
            processes = [process, *process.children()]
            peak = max(peak, *(member.memory_info().rss for member in processes))
        with suppress(psutil.TimeoutExpired):
            assert not process.wait(0.02), command
            return time.perf_counter() - start, peak / 2**20


def measure_best_of_three(make_command):
    """Return the seconds and MiB of the fastest of three runs, each of a new `make_command()`."""
    return min(measure_command(make_command()) for _ in range(3))


def repeat_cases(data, count, directory):
    """Copy the cases of `data` cyclically until `directory` has `count`, and return `directory`."""
    for number, pair in zip(range(count), itertools.cycle(list_pairs(data))):
        for side, path in zip(("prediction", "reference"), pair, strict=True):
            (directory / side).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / side / f"case_{number:05}{''.join(path.suffixes)}")
    return directory


def build_run_command(data, *options):
    """Return a `segeval run` command for `data`, with no cache and a new output directory."""
    out = tempfile.mkdtemp(dir=data)  # an existing output directory would resume its run
    sides = (data / "prediction", data / "reference")
    return [*SEGEVAL, "run", *sides, "--out", out, "--no-cache", "--quiet", *options]


def score_with_exacta(prediction, reference):
    return peers.score_with_exacta(*peers.load_pair(prediction, reference))


def run_exacta_pool(data, jobs):
    if jobs == 1:
        return list(itertools.starmap(score_with_exacta, list_pairs(data)))
    with multiprocessing.Pool(jobs) as pool:
        return pool.starmap(score_with_exacta, list_pairs(data), chunksize=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--cases", type=int, default=70)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--exacta-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.exacta_only:
        run_exacta_pool(arguments.data, arguments.jobs)
        return
    with tempfile.TemporaryDirectory() as name:
        temp_directory = Path(name)
        repeat_cases(arguments.data, arguments.cases, temp_directory)

        def build_command():
            return build_run_command(temp_directory, "--jobs", arguments.jobs)

        exacta = [
            sys.executable,
            __file__,
            temp_directory,
            "--jobs",
            arguments.jobs,
            "--exacta-only",
        ]
        rows = {
            "segeval --help": measure_best_of_three(lambda: [*SEGEVAL, "--help"]),
            "segeval run": measure_best_of_three(build_command),
            "segeval run, compiling": measure_command(
                build_command(), NUMBA_CACHE_DIR=str(temp_directory / "kernels")
            ),
            "exacta": measure_command(exacta, OMP_NUM_THREADS="1"),
        }
    print_heading(["Command", "Seconds", "MiB per process"])
    for label, (seconds, mib) in rows.items():
        print_row([label, f"{seconds:.2f}", f"{mib:.0f}"])
    print(f"\nSpeed-up: {rows['exacta'][0] / rows['segeval run'][0]:.1f}×")


if __name__ == "__main__":
    main()
