"""Large cohorts, worst-case masks and a cluster: python benchmarks/scale.py [PART ...] [--ct DATA]

The parts are cohort, audit, memory and cluster. The cluster part repeats DATA's cases; default: generated.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import distributed
import generated
import numpy as np
from command import SEGEVAL, build_run_command, measure_command, repeat_cases
from speed import print_heading, print_row


def write_small_cases(temp_directory):
    return generated.write_organs(
        temp_directory / "source", (96, 96, 48), count=100, cases=20, radii_range=(0.03, 0.09)
    )


def benchmark_audit(temp_directory, _):
    """Time audits with one model. The cases repeat, so every row is listed, which is the worst case."""
    source = write_small_cases(temp_directory)
    print_heading(["Cases of 100 structures", "Seconds", "MiB per process"])
    for count in (1000, 10_000):
        data = repeat_cases(str(source), count, temp_directory / f"audit-{count}")
        options = ["--model", data / "prediction", "--out", data / "audit", "--quiet", "--jobs", 2]
        seconds, mib = measure_command([*SEGEVAL, "audit", data / "reference", *options])
        print_row([f"{count:,}", f"{seconds:.1f}", f"{mib:.0f}"])


def benchmark_cohorts(temp_directory, _):
    """Time large cohorts of small volumes, so that the parent process's overhead is measurable."""
    source = write_small_cases(temp_directory)
    print_heading(["Cases of 100 structures", "Seconds", "Again, unchanged", "MiB per process"])
    for count in (1000, 10_000):
        command = build_run_command(
            repeat_cases(str(source), count, temp_directory / str(count)), "--jobs", 2
        )
        (seconds, mib) = measure_command(command)
        (resumed_seconds, resumed_mib) = measure_command(command)
        print_row(
            [
                f"{count:,}",
                f"{seconds:.1f}",
                f"{resumed_seconds:.1f}",
                f"{max(mib, resumed_mib):.0f}",
            ]
        )


def benchmark_memory(temp_directory, _):
    """Print the time and peak memory of each surface method on a long scan and a checkerboard."""
    board = (np.indices((256,) * 3, np.uint8).sum(axis=0) % 2).astype(np.uint8)
    checkerboard = generated.write_pair(temp_directory / "board", "board", 1 - board, board)
    long_scan = generated.write_organs(
        temp_directory / "tall", (512, 512, 2000), count=100, cases=1
    )
    print_heading(["Input", "Surface", "Seconds", "MiB"])
    for name, data in (
        ("512×512×2,000, 100 structures", long_scan),
        ("256³ checkerboard", checkerboard),
    ):
        for method in ("voxel", "surfel", "mesh"):
            (config := temp_directory / "protocol.yaml").write_text(
                f"surface: {{method: {method}}}"
            )
            seconds, mib = measure_command(build_run_command(data, "--config", config))
            print_row([name, method, f"{seconds:.1f}", f"{mib:.0f}"])


def benchmark_cluster(temp_directory, source):
    """Print the overhead of a local Dask cluster over local workers, on 200 cases from `source`."""
    data = repeat_cases(
        source or str(generated.write_organs(temp_directory / "ct")), 200, temp_directory / "many"
    )
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    local, cold, warm = [], [], []
    for _ in range(3):
        local.append(time_command(build_run_command(data, "--jobs", 2)))
        with distributed.LocalCluster(n_workers=2, **loopback) as dask:
            for times in (cold, warm):
                times.append(
                    time_command(build_run_command(data, "--scheduler", dask.scheduler_address))
                )
    print_heading(["200 CT cases on two cores", "Seconds", "Overhead"])
    for name, times in (("Local workers", local), ("Dask, first run", cold), ("Dask, again", warm)):
        print_row([name, f"{min(times):.2f}", f"{min(times) / min(local) - 1:+.0%}"])


def time_command(command):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main():
    parts = {
        "cohort": benchmark_cohorts,
        "audit": benchmark_audit,
        "memory": benchmark_memory,
        "cluster": benchmark_cluster,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--ct", metavar="DATA")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as temp_directory:
            parts[name](Path(temp_directory), arguments.ct)


if __name__ == "__main__":
    main()
