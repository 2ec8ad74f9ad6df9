"""The `Results` class, and the functions that save and load it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segeval.aggregation.summary import Summary
from segeval.aggregation.table import ScoreTable
from segeval.csv_files import Sheet
from segeval.errors import SuggestedFix, UsageError
from segeval.findings import Finding
from segeval.protocol.model import Protocol
from segeval.storage.codec import encode_document
from segeval.storage.json_text import format_json
from segeval.storage.locations import Locations

if TYPE_CHECKING:
    from segeval.storage.output_directory import OutputDirectory


@dataclass(frozen=True, repr=False)
class Results:
    """The per-case rows of a cohort, and their summary.

    Get one from `run`, `Evaluator.compute` or `load_results`. Printing it gives the command line's
    table.
    """

    statistics: Summary  # the typed form of `summary`
    table: ScoreTable
    sheets: dict[str, Sheet]  # the CSV files other than cases.csv, by file name
    locations: Locations | None = None  # the input paths, if the inputs were files
    nnunet_summary: str | None = None  # the text of nnunet_summary.json
    directory: Path | None = None  # set by `load_results`
    # Summary.json as loaded, before any migration.
    document: dict[str, Any] | None = field(default=None, compare=False)
    # Most likely first; never stored.
    fixes: Sequence[SuggestedFix] = field(default=(), compare=False)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, as a dictionary."""
        return self.document or encode_document(
            self.statistics, self.locations.redact if self.locations else None
        )

    @property
    def protocol(self) -> Protocol:
        """The protocol with which the cases were scored."""
        return self.statistics.protocol

    @property
    def complete(self) -> bool:
        """True if every case was scored and no cohort metric failed."""
        return self.statistics.complete

    @property
    def is_success(self) -> bool:
        """True if the results are complete and every suspected misreading is accepted."""
        return self.complete and not self.statistics.unaccepted_findings

    @property
    def unscored(self) -> int:
        """The number of cases that are missing or have an error."""
        return self.statistics.cases.total - self.statistics.cases.scored

    @property
    def findings(self) -> list[Finding]:
        """The findings of the run, each with a `level`, `code`, `message` and `case`."""
        return self.statistics.findings

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of cases.csv as dictionaries by column name, with None for an empty cell."""
        return self.table.to_sheet().rows()

    def flat(self, prefix: str = "") -> dict[str, float]:
        """Return the means as a flat dictionary for a logger.

        Args:
            prefix: Text to prepend to every key, such as "val/".

        Returns:
            The mean over structures under keys such as `dice`, and each structure's mean under keys
            such as `dice/liver`. Undefined means are omitted.
        """
        means = dict(self.statistics.macro)
        for name, structure in self.statistics.structures.items():
            means |= {f"{m}/{name}": structure.get_estimate(m).value for m in self.protocol.metrics}
        return {prefix + key: float(mean) for key, mean in means.items() if mean is not None}

    def replace_statistics(self, **changes: Any) -> Results:
        """Return a copy in which the `Summary` fields named in `changes` are replaced."""
        return replace(self, statistics=replace(self.statistics, **changes), document=None)

    def to_pandas(self) -> Any:
        """Return the rows of cases.csv as a pandas DataFrame.

        Returns:
            One row per case and structure, with NaN for an undefined value.

        Raises:
            UsageError: If pandas is not installed.
        """
        try:
            import pandas as pd
        except ImportError:
            raise UsageError("to_pandas() needs pandas: pip install pandas") from None
        frame = pd.DataFrame(self.table.records(), columns=self.table.header)
        return frame.astype(
            {
                name: float
                for name in self.table.columns
                if name in frame and frame[name].dtype == object
            }
        )

    def summary_json(self) -> str:
        """Return the text of summary.json."""
        return format_json(self.summary)

    def __str__(self) -> str:
        from segeval.results.terminal_table import build_summary_table, render_text

        return render_text(build_summary_table(self.statistics, width=80), width=80)

    def __repr__(self) -> str:
        return f"<Results of { {k: n for k, n in vars(self.statistics.cases).items() if n is not None} }>"

    def save(self, folder: str | os.PathLike[str], *, keep_protocol: bool = False) -> None:
        """Write the result files, replacing any earlier results in the directory.

        Args:
            folder: The output directory. It is created if necessary.
            keep_protocol: If True, do not write protocol.yaml, such as when that file was the run's
                input.

        Raises:
            UsageError: If `folder` is not writable, or a file that segeval did not write would be
                replaced.
        """
        from segeval.storage.output_directory import open_output_directory

        with open_output_directory(Path(folder)) as output_directory:
            save_results(self, output_directory, keep_protocol=keep_protocol)


def save_results(
    results: Results, output_directory: OutputDirectory, *, keep_protocol: bool
) -> None:
    """Write `results` to the open directory `output_directory`. `keep_protocol` is as in `Results.save`."""
    from segeval.storage.result_files import ResultFiles, write_result_files

    content = ResultFiles(
        summary=results.statistics,
        document=results.summary,
        table=results.table,
        sheets=results.sheets,
        locations=results.locations,
        nnunet_summary=results.nnunet_summary,
    )
    write_result_files(content, output_directory, keep_protocol=keep_protocol)


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Load the results that `segeval run` or `Results.save` wrote.

    Older format versions are upgraded in memory. Plug-in metrics need not be loaded.

    Args:
        folder: The directory that contains summary.json and cases.csv.

    Returns:
        The `Results`.

    Raises:
        UsageError: If a required file is missing or damaged, or the scores were edited.
    """
    from segeval.storage.result_files import read_result_files

    content = read_result_files(Path(folder))
    return Results(
        statistics=content.summary,
        table=content.table,
        sheets=content.sheets,
        locations=content.locations,
        nnunet_summary=content.nnunet_summary,
        directory=Path(folder),
        document=content.document,
    )
