"""Time compare, gate and report on large synthetic results: python benchmarks/decisions.py"""

import tempfile
from pathlib import Path

import numpy as np
from command import SEGEVAL, measure_command, repeat_cases
from generated import write_organs
from speed import print_heading, print_row

import segeval
from segeval.results.assembly import CohortContext, assemble_results
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import Status, build_row_columns
from segeval.scoring.scores import CaseScores, Rows


def write_results(directory, cases, structures, seed, **keys):
    """Save random results with `cases` cases and `structures` structures, without scoring images."""
    rng, names = np.random.default_rng(seed), [f"organ_{n}" for n in range(structures)]
    protocol = segeval.load_protocol(
        {"structures": {name: n + 1 for n, name in enumerate(names)}, **keys}
    )
    shape = structures, len(build_row_columns(protocol))
    is_reference_column = [
        column.name in ("tp", "fn", "ref_volume_ml") for column in build_row_columns(protocol)
    ]

    def sample_values():
        samples = rng.beta(8, 2, shape)
        samples[:, is_reference_column] = 1  # all models have the same references
        return samples

    statuses = np.full(structures, Status.OK, np.uint8)
    scores = {
        f"case_{n:05}": CaseScores(rows=Rows(names, statuses, sample_values()), fingerprint="0")
        for n in range(cases)
    }
    assemble_results(scores, ResolvedProtocol(protocol, "mm"), CohortContext()).save(directory)
    return directory


def main():
    print_heading(["Command", "Seconds", "MiB"])
    with tempfile.TemporaryDirectory() as name:
        temp_directory = Path(name)
        protocol_keys = {"metrics": ["dice", "hd95"], "aggregate": {"bootstrap_draws": 1000}}
        models = [
            write_results(temp_directory / f"model_{n}", 1000, 20, n, **protocol_keys)
            for n in range(20)
        ]
        gates = [{"metric": "dice", "min": 0, "max_worsening": 1}]
        typical_results = write_results(temp_directory / "ordinary", 100, 20, 0, gates=gates)
        write_organs(temp_directory / "few", (96, 96, 48), 100, cases=10)
        repeat_cases(str(temp_directory / "few"), 1000, temp_directory)
        large_results = temp_directory / "large"
        segeval.run(
            temp_directory / "prediction",
            temp_directory / "reference",
            out=large_results,
            cache=False,
        )
        commands = {
            "compare: 20 models, 1,000 cases, 20 structures": [
                "compare",
                *models,
                "--out",
                temp_directory / "out",
            ],
            "gate with a baseline: 100 cases, 20 structures": [
                "gate",
                typical_results,
                "--baseline",
                typical_results,
            ],
        }
        commands["report: 1,000 cases, 100 structures"] = ["report", large_results]
        for label, arguments in commands.items():
            seconds, mib = measure_command([*SEGEVAL, *arguments])
            print_row([label, f"{seconds:.2f}", f"{mib:.0f}"])
        print(f"\nThe report has {(large_results / 'report.html').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
