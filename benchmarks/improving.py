"""Time `diagnose`, `tune`, `apply` and `audit` beside `run`, on one core.

    python benchmarks/improving.py [DATA ...] [--metric NAME]

DATA is as in speed.py. With no DATA, generated cases are used. Times are seconds per case, the best
of two to five passes in a warm process. `run` has no reference cache, since the others use none.
`apply` takes the protocol that `tune` chose, and writes to a new directory in each pass.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import generated
from speed import (
    measure_best_time,
    parse_data_directories,
    print_heading,
    print_row,
    run_isolated,
    use_one_core,
)

import segeval

measure_time = partial(measure_best_time, min_repeats=2)


def time_commands(data, metric):
    """Return the table cells of `data`, with `tune` improving `metric`."""
    predictions, references = parse_data_directories(data)
    run_seconds, results = measure_time(
        lambda: segeval.run(predictions, references, jobs=1, cache=False)
    )
    assert results.complete, results.findings
    diagnose_seconds, _ = measure_time(lambda: segeval.diagnose(results, jobs=1))
    tune_seconds, tuning = measure_time(
        lambda: segeval.tune(predictions, references, metric=metric, jobs=1)
    )
    with tempfile.TemporaryDirectory() as root:
        apply_seconds, applied = measure_time(
            lambda: segeval.apply(
                predictions, tuning["protocol"], tempfile.mkdtemp(dir=root), jobs=1
            )
        )
    assert applied["complete"] and not applied["resumed"], applied
    step_count = tuning["keep_largest_foreground"] + sum(
        len(entry["postprocess"]) for entry in tuning["structures"].values()
    )
    audit_seconds, _ = measure_time(lambda: segeval.audit(references, predictions, jobs=1))
    all_seconds = (run_seconds, diagnose_seconds, tune_seconds, apply_seconds, audit_seconds)
    return [
        *(f"{seconds / tuning['cases']:.4f}" for seconds in all_seconds),
        f"{diagnose_seconds / run_seconds:.1f}×",
        f"{audit_seconds / run_seconds:.1f}×",
        str(step_count),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    parser.add_argument("--metric", default="dice", help="the metric that tune improves")
    arguments = parser.parse_args()
    use_one_core()
    print_heading(
        [
            "Data",
            "run",
            "diagnose",
            "tune",
            "apply",
            "audit",
            "diagnose / run",
            "audit / run",
            "Steps applied",
        ]
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        for data in arguments.data or [
            str(generated.write_organs(Path(temp_directory, "generated")))
        ]:
            cells = run_isolated(partial(time_commands, data, arguments.metric), None)
            print_row([Path(data).name, *cells])


if __name__ == "__main__":
    main()
