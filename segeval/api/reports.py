"""Entry points for writing reports, workbooks and error maps."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypeVar

from segeval.api.arguments import PathLike, ResultsLike, as_results, to_optional_path
from segeval.errors import UsageError
from segeval.protocol.loading import ProtocolLike, with_sections
from segeval.results.results import Results
from segeval.results.studies import Agreement, Comparison
from segeval.storage.codec import decode_document
from segeval.storage.output_directory import open_output_directory
from segeval.storage.output_files import AGREEMENT, COMPARISON, PAPER_FILES, REPORT, WORKBOOK

Study = TypeVar("Study", Agreement, Comparison)


def write_report(
    results: ResultsLike,
    protocol: ProtocolLike = None,
    *,
    out: PathLike | None = None,
    images: PathLike | None = None,
    window: tuple[float, float] | None = None,
    pictures: int | None = None,
    figures: PathLike | None = None,
    jobs: int | None = None,
) -> Path:
    """Write a report as one HTML file that works offline.

    For a run, unless `out` is given, a paper's table, methods paragraph and bibliography are
    written beside it, as `compare` writes them for several models.

    Args:
        results: A `Results` object, or the output directory of a run, a comparison or an agreement
            study.
        protocol: A protocol whose `report` and `comparison` sections replace those of a run's
            results. `comparison.metrics` chooses the metrics of the paper's table.
        out: The file to write. None writes report.html in the directory `results`.
        images: The directory of the scans to draw under the masks. With None, the report contains
            no scan data.
        window: The scans' intensity `(level, width)`. None chooses it for each image.
        pictures: The maximum number of rows that get images. None gives them to the 24 worst rows,
            and a small one to the other rows beyond the limits, within 500 rows, 100 cases and 8 MB.
        figures: A directory in which to also save the figures, as SVG and PDF.
        jobs: The number of worker processes that render the cases. None chooses it automatically.

    Returns:
        The path of the HTML file.

    Raises:
        UsageError: If `results` cannot be loaded, `out` is None for a `Results` object, `images`
            does not exist, the width is not positive, or a file cannot be replaced.
    """
    from segeval.report import figures as figure_files
    from segeval.report import study_pages
    from segeval.report.figures import use_chart_style
    from segeval.report.paper_files import write_run_paper
    from segeval.report.run_page import build_run_page

    directory = None if isinstance(results, Results) else Path(results)
    if (path := to_optional_path(out) or (directory and directory / REPORT)) is None:
        raise UsageError("results is not a directory, so out= must name the file to write.")
    if images is not None and not Path(images).exists():
        raise UsageError(f"{images} does not exist. Check the path.")
    if window and not window[1] > 0:
        raise UsageError(f"The window's width must be positive, not {window[1]:g}.")
    with use_chart_style(), open_output_directory(path.parent) as output_directory:
        output_directory.require_replaceable([path.name])
        if directory and (directory / COMPARISON).exists():
            page = study_pages.build_comparison_page(
                _read_study(Comparison, directory / COMPARISON)
            )
        elif directory and (directory / AGREEMENT).exists():
            page = study_pages.build_agreement_page(_read_study(Agreement, directory / AGREEMENT))
        else:
            loaded = as_results(results)
            output_directory.require_replaceable(PAPER_FILES if out is None else ())
            report_protocol = with_sections(loaded.protocol, protocol, ["report", "comparison"])
            page = build_run_page(
                loaded,
                report_protocol.report,
                pictures=pictures,
                images=to_optional_path(images),
                window=window,
                jobs=jobs,
            )
            if out is None:
                write_run_paper(loaded, report_protocol.comparison.metrics, output_directory)
        if figures is not None:
            cases = figure_files.plot_worst_cases(
                page.extras.get("worst", ()), page.units["length"]
            )
            figure_files.save_figures([*page.charts, *cases], Path(figures))
        output_directory.write_text(path.name, page.html())
    return path


def write_workbook(results: ResultsLike, out: PathLike | None = None) -> Path:
    """Write an Excel workbook with the summary, all rows, the name matching and the methods.

    Args:
        results: A `Results` object, or a results directory.
        out: The file to write. None writes results.xlsx in the directory that `results` was loaded
            from.

    Returns:
        The path of the workbook.

    Raises:
        UsageError: If `results` cannot be loaded, `out` is None and `results` has no directory, or
            the file cannot be written.
    """
    from segeval.report.workbook import render_workbook

    loaded = as_results(results)
    path = to_optional_path(out) or (loaded.directory and loaded.directory / WORKBOOK)
    if path is None:
        raise UsageError("results is not a directory, so out= must name the file to write.")
    with open_output_directory(path.parent) as output_directory:
        output_directory.write(
            path.name, lambda temporary: temporary.write_bytes(render_workbook(loaded))
        )
    return path


def error_maps(
    results: ResultsLike, case: str, out: PathLike, *, structure: str | None = None
) -> list[Path]:
    """Write one case's error labels and surface distances as NIfTI files.

    The labels are 1 for a true positive, 2 for a false positive, 3 for a false negative and 4 for a
    voxel assigned to the wrong structure. The case's input files are read again.

    Args:
        results: A `Results` object, or a results directory.
        case: The case id.
        out: The directory for the two files.
        structure: The structure to map. None maps all of them.

    Returns:
        The paths of the error labels and of the distances.

    Raises:
        UsageError: If `case` or `structure` is unknown, the input files cannot be read, or `out` is
            unusable.
    """
    from segeval.report.error_maps import write_error_maps

    return write_error_maps(as_results(results), case, structure, Path(out))


def _read_study(study_type: type[Study], path: Path) -> Study:
    """Decode the JSON file `path` as a `study_type`. Raises UsageError if that fails."""
    try:
        return decode_document(study_type, json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{path} is damaged or is not segeval's. Run the command again.") from None
