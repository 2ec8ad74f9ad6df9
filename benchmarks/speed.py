"""Time segeval beside other tools on one core, and check that the values agree.

    python benchmarks/speed.py [DATA ...] [--job NAME] [--peers NAME,...]

Each DATA directory holds reference/ and prediction/; write DATA:NAME for another prediction directory.
With no DATA, generated cases are used. Times are seconds per case from files to numbers, the best
of up to five passes in a warm process, with and without the reference cache.
jobs.py lists the jobs and their peers.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import generated
import peers
from jobs import JOBS
from zlib_ng import gzip_ng

import segeval

REPEAT_SECONDS = 4


def parse_data_directories(data):
    """Return the prediction and reference directories of `data`, given as ROOT or ROOT:NAME."""
    root, _, name = data.partition(":")
    return Path(root, name or "prediction"), Path(root, "reference")


def list_pairs(data):
    """Return the `(prediction, reference)` paths of each case of `data`."""
    predictions, references = parse_data_directories(data)
    return [(predictions / path.name, path) for path in sorted(references.iterdir())]


def decompress_files(files):
    for path in files:
        with gzip_ng.open(path) as stream:
            while stream.read(1 << 18):
                pass


def time_decompression(data):
    """Return the seconds needed just to decompress the files of `data`, or None if not gzipped."""
    files = [path for pair in list_pairs(data) for path in pair]
    return (
        measure_best_time(lambda: decompress_files(files))[0] if files[0].suffix == ".gz" else None
    )


def time_segeval(data, protocol=None, **options):
    """Return the best seconds of a one-process run on `data`, and its rows by `(case, structure)`."""
    # The peers identify structures only by label.
    protocol = {"reference": {"names": {}}, "prediction": {"names": {}}} | (protocol or {})
    seconds, results = measure_best_time(
        lambda: segeval.run(*parse_data_directories(data), protocol, jobs=1, **options)
    )
    assert results.complete, results.findings
    return seconds, {(row["case"], row["structure"]): row for row in results.rows}


def time_in_memory(function, data, order):
    """Time `function` on preloaded arrays in memory `order` "C" or "F"; return seconds and scores."""
    loaded = {
        reference.name.split(".")[0]: peers.load_pair(p, reference)
        for p, reference in list_pairs(data)
    }
    arrays = {
        name: (p.copy(order), r.copy(order), spacing) for name, (p, r, spacing) in loaded.items()
    }
    function(*generated.make_warm_up_pair())
    return measure_best_time(
        lambda: {
            (name, str(n)): row
            for name, case in arrays.items()
            for n, row in function(*case).items()
        },
        min_repeats=2,
    )


def compare_in_memory(data, job, peer_names, timeout):
    """Return the table cells that compare segeval with the fastest peer on arrays in C and F order."""
    case_count, cells = len(list_pairs(data)), []
    for order in "CF":
        evaluate = partial(segeval.evaluate, protocol=job.protocol)
        seconds, segeval_scores = run_isolated(partial(time_in_memory, evaluate, data, order), None)
        fastest = timeout
        for name in peer_names:
            function, shared_metrics = job.peers[name]
            if result := run_isolated(partial(time_in_memory, function, data, order), timeout):
                check_agreement(segeval_scores, result[1], shared_metrics, name, job.tolerance)
                fastest = min(fastest, result[0])
        cells += [
            f"{seconds / case_count:.4f}",
            f"{fastest / case_count:.3f}",
            f"**{fastest / seconds:.1f}×**",
        ]
    return cells


def time_peer(function, data):
    """Return the best seconds of the peer `function` on the files of `data`, and its scores."""
    function(*generated.make_warm_up_pair())
    return measure_best_time(
        lambda: {
            (reference.name.split(".")[0], str(label)): scores
            for prediction, reference in list_pairs(data)
            for label, scores in peers.score_files(function, prediction, reference).items()
        },
        min_repeats=1,
    )


def measure_best_time(function, min_repeats=3):
    """Return the minimum seconds over at least `min_repeats` calls of `function`, and its last result."""
    times = []
    while len(times) < min_repeats or (len(times) < 5 and sum(times) < REPEAT_SECONDS):
        start = time.perf_counter()
        value = function()
        times.append(time.perf_counter() - start)
    return min(times), value


def run_isolated(function, timeout):
    """Return `function()` from a fresh process, or None if it takes more than `timeout` seconds."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(function).get(timeout)
        except multiprocessing.TimeoutError:
            return None


def check_agreement(segeval_scores, peer_scores, metrics, peer, tolerance):
    """Exit if any of `metrics` differs by more than `tolerance`, which is relative for values above 1."""
    for key, scores in peer_scores.items():
        for metric in metrics:
            if abs(segeval_scores[key][metric] - scores[metric]) > tolerance * max(
                1, scores[metric]
            ):
                raise SystemExit(
                    f"{key} {metric}: {segeval_scores[key][metric]}, {peer} {scores[metric]}"
                )


def compare_from_files(data, job, peer_names, timeout):
    """Return the table cells that compare segeval with each peer, from files to scores."""
    case_count = len(list_pairs(data))
    seconds, segeval_scores = run_isolated(
        partial(time_segeval, data, job.protocol, cache=False), None
    )
    with tempfile.TemporaryDirectory() as cache:
        cached_seconds = run_isolated(
            partial(time_segeval, data, job.protocol, cache_dir=cache), None
        )[0]
    cells = [
        f"{time / case_count:.4f}" if time else ""
        for time in (time_decompression(data), seconds, cached_seconds)
    ]
    fastest = timeout
    for name in peer_names:
        function, shared_metrics = job.peers[name]
        result = run_isolated(partial(time_peer, function, data), timeout)
        if result:
            check_agreement(segeval_scores, result[1], shared_metrics, name, job.tolerance)
            fastest = min(fastest, result[0])
        cells.append(
            f"{result[0] / case_count:.3f}" if result else f"over {timeout / case_count:.0f}"
        )
    return [*cells, f"**{fastest / seconds:.1f}×**", f"{fastest / cached_seconds:.1f}×"]


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_heading(cells):
    print_row(cells)
    print("|---" * len(cells) + "|")


def use_one_core():
    """Limit numerical libraries to one thread and, where supported, pin this process to one core."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    parser.add_argument("--job", choices=JOBS, default="default")
    parser.add_argument("--peers", help="default: the job's default peers")
    parser.add_argument("--arrays", action="store_true", help="from arrays in memory")
    parser.add_argument("--limit", type=float, default=100, help="seconds per peer and data set")
    arguments = parser.parse_args()
    use_one_core()
    os.environ["PYTHONWARNINGS"] = "ignore"  # silence the peers' warnings
    job = JOBS[arguments.job]
    peer_names = (
        arguments.peers.split(",") if arguments.peers else list(job.peers)[: job.default_peer_count]
    )
    if arguments.arrays:
        print_heading(
            ["Data", *(f"{order}: {x}" for order in "CF" for x in ("segeval", "peer", "speed-up"))]
        )
    else:
        print_heading(["Data", "Inflating", "segeval", "Cached", *peer_names, "Speed-up", "Cached"])
    run_comparison = compare_in_memory if arguments.arrays else compare_from_files
    with tempfile.TemporaryDirectory() as temp_directory:
        for data in arguments.data or [
            str(generated.write_organs(Path(temp_directory, "generated")))
        ]:
            print_row([Path(data).name, *run_comparison(data, job, peer_names, arguments.limit)])


if __name__ == "__main__":
    main()
