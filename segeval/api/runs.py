"""Entry point for scoring files and directories."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

from segeval.api.arguments import (
    Directories,
    PathLike,
    ResultsLike,
    as_results,
    load_cohort,
    to_optional_path,
)
from segeval.autoconfig.cohorts import (
    resolve_from_all_files,
    resolve_from_sample,
    score_sampled_models,
)
from segeval.autoconfig.preconditions import require_scorable
from segeval.dataset.case import Case
from segeval.dataset.cohort import Cohort
from segeval.errors import SegevalError, UsageError
from segeval.execution.cache import ReferenceCache
from segeval.execution.dispatch import Executor, Progress, WorkerOptions
from segeval.execution.journal import Journal
from segeval.execution.runner import Model
from segeval.protocol.loading import (
    ProtocolLike,
    WithSettings,
    get_protocol_path,
    load_protocol,
    with_keys,
)
from segeval.protocol.model import Protocol
from segeval.results.results import Results, save_results
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.storage import output_files
from segeval.storage.directory_lock import lock_output_directories
from segeval.storage.locations import Locations
from segeval.storage.output_directory import OutputDirectory, open_output_directory
from segeval.storage.result_files import list_sheet_names, require_results_writable


@dataclass
class _ModelEntry:
    """One model of a run, with its output directory."""

    cohort: Cohort
    protocol: Protocol
    directory: Path | None
    keeps_protocol: bool  # protocol.yaml in `directory` is an input and must not be overwritten
    output: OutputDirectory | None = None


@overload
def run(
    predictions: PathLike, references: PathLike, protocol: ProtocolLike = None, **options: Any
) -> Results: ...
@overload
def run(
    predictions: Mapping[str, PathLike],
    references: PathLike,
    protocol: ProtocolLike = None,
    **options: Any,
) -> dict[str, Results]: ...
def run(  # type: ignore[misc]
    predictions: PathLike | Mapping[str, PathLike],
    references: PathLike,
    protocol: ProtocolLike = None,
    *,
    preset: str | None = None,
    out: PathLike | None = None,
    replace_other_results: bool = True,
    gates: bool = True,
    baseline: ResultsLike | None = None,
    nnunet_summary: bool = False,
    manifest: PathLike | None = None,
    splits: PathLike | None = None,
    images: PathLike | None = None,
    regions: PathLike | None = None,
    raters: Directories = (),
    jobs: int | None = None,
    time_limit: float | None = None,
    client: Any = None,
    cache: bool = True,
    cache_dir: PathLike | None = None,
    progress: Progress | None = None,
) -> Results | dict[str, Results]:
    """Score two directories, or two files, as `segeval run` does.

    A case that cannot be scored raises nothing: it gets a finding, and `Results.complete` is False.

    Args:
        predictions: A directory or file, or a mapping from model name to one. Several models share
            the reading of each reference.
        references: The directory or file of the references.
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`. None uses the
            defaults.
        preset: The name of a preset that replaces the one in `protocol`.
        out: The directory for the result files, with a subdirectory per model if `predictions` is a
            mapping. With None, no results are written and the run cannot be resumed.
        replace_other_results: If False, raise when `out` holds results of other inputs.
        gates: If False, skip the protocol's gates, such as when creating the first baseline.
        baseline: Earlier results, or their directory, for the protocol's gates to compare with. The
            verdict is in `summary["gates"]`; a failed gate raises nothing.
        nnunet_summary: If True, also write nnunet_summary.json to `out`.
        manifest: A CSV or .xlsx file that lists or selects cases, with their patients and
            subgroups.
        splits: nnU-Net's splits_final.json, if it is not beside the references.
        images: The directory of the scans, which give DICOM references their grid.
        regions: A directory with one mask per case. Voxels outside the mask are not scored.
        raters: The directories of additional references, or a mapping from rater name to directory.
        jobs: The number of worker processes. None chooses it from the available cores and the size
            of the cohort.
        time_limit: The timeout of one case, in seconds. Unsupported with `client`.
        client: A `distributed.Client`, or a Dask scheduler's address, to use instead of local
            workers.
        cache: If False, neither read nor write the reference cache.
        cache_dir: The directory of the reference cache. None uses the default location.
        progress: A callback that receives the number of finished cases and the total.

    Returns:
        The `Results` or, if `predictions` is a mapping, a dictionary of them by model name.

    Raises:
        ProtocolError: If `protocol` or `preset` is invalid, or a gate matches nothing.
        UsageError: If the files cannot be paired, `out` is unusable, or the arguments conflict.

    Example:
        >>> import segeval
        >>> results = segeval.run("sample_data/model_a", "sample_data/references")
        >>> results.complete
        True
    """
    workers = WorkerOptions(jobs, time_limit)
    loaded_protocol = load_protocol(protocol, preset=preset)
    predictions_by_model = predictions if isinstance(predictions, Mapping) else {"": predictions}
    if predictions_by_model is predictions:
        _require_directory_names(predictions_by_model)
    entries, validation_errors = dict[str, _ModelEntry](), list[SegevalError]()
    for name, prediction_path in predictions_by_model.items():
        try:
            cohort, cohort_protocol = load_cohort(
                prediction_path,
                references,
                loaded_protocol,
                manifest,
                splits,
                images,
                regions,
                raters,
            )
            require_scorable(cohort, cohort_protocol)
        except UsageError as error:
            validation_errors.append(error)
            continue
        output_path = None if out is None else Path(out, name)
        keeps_protocol = bool(
            output_path
            and _is_input_protocol(output_path / output_files.PROTOCOL, protocol, preset)
        )
        entries[name] = _ModelEntry(
            cohort,
            cohort_protocol if gates else with_keys(cohort_protocol, gates=[]),
            output_path,
            keeps_protocol,
        )
    _raise_combined_errors(validation_errors)
    baseline_results = _prepare_gates(list(entries.values()), baseline, gates)
    reference_cache = ReferenceCache.from_directory(to_optional_path(cache_dir)) if cache else None
    cases = [case for entry in entries.values() for case in entry.cohort.cases]
    with ExitStack() as stack:
        if client is not None:
            workers = _attach_cluster(workers, client, cases, stack)
        for entry in entries.values():
            if entry.directory:
                entry.output = stack.enter_context(open_output_directory(entry.directory))
                extra_files = [
                    *list_sheet_names(entry.protocol),
                    *([output_files.NNUNET] if nnunet_summary else []),
                ]
                require_results_writable(
                    entry.output, extra_files, keep_protocol=entry.keeps_protocol
                )
        with workers.start_executor(cases) as executor:
            cohorts = [(entry.cohort, entry.protocol) for entry in entries.values()]
            models = _resolve_models(cohorts, executor, baseline_results)
            # Lock after validation, so that a rejected run leaves earlier results intact.
            if out is not None:
                targets = [entry.output for entry in entries.values() if entry.output]
                sources = [Locations.from_cohort(model.cohort).sources for model in models]
                state_directories = stack.enter_context(
                    lock_output_directories(Path(out), targets, sources, replace_other_results)
                )
                journals = map(Journal, state_directories)
                models = [m._replace(journal=j) for m, j in zip(models, journals, strict=True)]
            scored = score_sampled_models(cohorts, models, executor, reference_cache, progress)
        results_by_model, skipped_gates = {}, 0 if gates else len(loaded_protocol.gates)
        for (name, entry), (cohort, _, results) in zip(entries.items(), scored, strict=True):
            results = results.replace_statistics(skipped_gates=skipped_gates or None)
            if nnunet_summary:
                results = _add_nnunet_summary(results, cohort)
            try:
                if model_gates := results.protocol.gates:
                    from segeval.analysis.gates import apply_gates

                    results = results.replace_statistics(
                        gates=apply_gates(model_gates, results, baseline_results)
                    )
            except SegevalError as error:  # save the scores even if a gate matches nothing
                validation_errors.append(error)
            if entry.output:
                save_results(results, entry.output, keep_protocol=entry.keeps_protocol)
            results_by_model[name] = results
        _raise_combined_errors(validation_errors)
    return results_by_model if predictions_by_model is predictions else results_by_model[""]


def _resolve_models(
    cohorts: Sequence[tuple[Cohort, Protocol]], executor: Executor, baseline: Results | None
) -> list[Model]:
    """Resolve each model's cohort, and raise if it is incompatible with its gates or `baseline`."""

    def validate_models(resolved_cohorts: Sequence[tuple[Cohort, ResolvedProtocol]]) -> list[Model]:
        for _, resolved in resolved_cohorts:
            _validate_gates(resolved.protocol, baseline)
            if baseline:
                from segeval.analysis.comparable import require_same_test

                require_same_test(
                    {"the baseline": baseline.protocol, "this run": resolved.protocol}
                )
        return [Model(*model) for model in resolved_cohorts]

    sampled = resolve_from_sample(cohorts, executor)
    try:
        return validate_models(sampled)
    except SegevalError:  # a file outside the sample may have the missing structure
        return validate_models(resolve_from_all_files(cohorts, executor))


def _raise_combined_errors(errors: list[SegevalError]) -> None:
    """Raise one error that lists every distinct cause in `errors`. Do nothing if it is empty."""
    if len(causes := dict.fromkeys(error.cause for error in errors)) > 1:
        raise UsageError("\n".join(causes), *(fix for error in errors for fix in error.fixes))
    if errors:
        raise errors[0]


def _require_directory_names(names: Collection[str]) -> None:
    """Raise UsageError unless the model `names` are valid, distinct directory names on every platform."""
    for name in names:
        if not name.isprintable() or re.search(r'^\.|^$|[<>:"/\\|?*]|[. ]$', name):
            raise UsageError(
                f"'{name}' is not a valid directory name. Give the model another NAME=."
            )
    if not names or len({name.casefold() for name in names}) < len(names):
        raise UsageError(
            f"Each model needs a unique name, ignoring letter case, but got {list(names)}."
        )


def _attach_cluster(
    workers: WorkerOptions, client: Any, cases: list[Case], stack: ExitStack
) -> WorkerOptions:
    """Return `workers` with the validated cluster of `client`, a Dask client or scheduler address.

    A connection opened here closes with `stack`. Raises `UsageError` if `workers` has a time limit.
    """
    from segeval.execution.cluster import Cluster, connect_client

    if workers.time_limit:
        raise UsageError(
            f"--time-limit {workers.time_limit:g} is unsupported with --scheduler: Dask cannot cancel "
            "running tasks. Remove either option."
        )
    cluster = Cluster(
        stack.enter_context(connect_client(client)) if isinstance(client, str) else client
    )
    cluster.validate_workers(path.absolute() for case in cases for path in case.paths)
    return replace(workers, cluster=cluster)


def _prepare_gates(
    entries: list[_ModelEntry], baseline: ResultsLike | None, checks_gates: bool
) -> Results | None:
    """Load and return `baseline`. Raise for gate and baseline errors detectable before scoring.

    Returns None if `baseline` is None.
    """
    is_stored = baseline is not None and not isinstance(baseline, Results)
    for out in filter(None, (entry.directory for entry in entries)):
        if is_stored and out.resolve() == Path(str(baseline)).resolve():
            raise UsageError(f"{out} is the baseline and would be replaced. Choose another --out.")
    baseline_results = None if baseline is None else as_results(baseline)
    if baseline_results and checks_gates and not entries[0].protocol.gates:
        raise UsageError(
            "A baseline was given, but the protocol has no gates. Add one with max_worsening, or "
            "show the changes with --markdown."
        )
    for entry in entries:
        _validate_gates(entry.protocol, baseline_results, entry.cohort)
    return baseline_results


def _validate_gates(
    protocol: Protocol, baseline: Results | None, cohort: Cohort | None = None
) -> None:
    """Raise if the gates of `protocol` or `baseline` are invalid. Without either, import nothing."""
    if protocol.gates or baseline:
        from segeval.analysis.gates import validate_gates

        validate_gates(protocol.gates, protocol, None, baseline, cohort)


def _add_nnunet_summary(results: Results, cohort: Cohort) -> Results:
    """Return `results` with the text of nnunet_summary.json attached."""
    from segeval.results.exports import format_nnunet_summary

    labels_by_name: dict[str, int | list[int]] = {
        name: label for label, name in cohort.predicted_names.items()
    }
    text = format_nnunet_summary(
        results, cohort.dataset.structures if cohort.dataset else labels_by_name
    )
    return replace(results, nnunet_summary=text)


def _is_input_protocol(stored_path: Path, protocol: ProtocolLike, preset: str | None) -> bool:
    """Return True if `protocol` is the file `stored_path`, which then must not be overwritten.

    Raises `UsageError` if it is that file and `preset` or settings would change it.
    """
    if not (
        (protocol_path := get_protocol_path(protocol))
        and stored_path.exists()
        and stored_path.samefile(protocol_path)
    ):
        return False
    if preset or (isinstance(protocol, WithSettings) and protocol.settings):
        raise UsageError(
            f"{stored_path} is an input, and --preset or --set would rewrite it. Choose another --out."
        )
    return True
