"""Entry points for choosing post-processing and ensembles, and for applying them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from segeval.api.arguments import PathLike, load_cohort
from segeval.autoconfig.cohorts import resolve_from_all_files
from segeval.autoconfig.numbering import with_table_numbers
from segeval.autoconfig.preconditions import require_scorable
from segeval.dataset.cohort import Cohort
from segeval.errors import SuggestedFix, UsageError
from segeval.execution.dispatch import Executor, Progress, WorkerOptions
from segeval.execution.runner import Model, ScoredModel, score_models
from segeval.findings import Finding, merge_findings
from segeval.protocol.loading import ProtocolLike, get_protocol_path, load_protocol
from segeval.protocol.model import Protocol
from segeval.protocol.yaml_text import format_yaml
from segeval.results.terminal_table import has_scores
from segeval.storage import output_files
from segeval.storage.json_text import format_json
from segeval.storage.locations import redact_findings
from segeval.storage.output_directory import OutputDirectory, open_study_directory
from segeval.storage.result_files import PROTOCOL_HEADING
from segeval.tuning import protocols
from segeval.tuning.applying import Applied, apply_protocol, select_models
from segeval.tuning.outcome import Tuning
from segeval.tuning.search import run_search
from segeval.tuning.search_setup import SearchSetup
from segeval.tuning.search_summary import summarise_search

Models = PathLike | Mapping[str, PathLike]


def tune(
    predictions: Models,
    references: PathLike,
    protocol: ProtocolLike = None,
    *,
    out: PathLike | None = None,
    metric: str = "dice",
    nnunet: bool = False,
    preset: str | None = None,
    manifest: PathLike | None = None,
    splits: PathLike | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Search for the post-processing, and the model or ensemble, that improve a metric on new patients.

    Args:
        predictions: A directory of held-out predictions, or a mapping from model name to one.
        references: The directory of the references.
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`. Its post-processing is
            replaced.
        out: The directory for protocol.yaml and tuning.json. With None, nothing is written.
        metric: The metric to improve. It must have a value per case.
        nnunet: If True, use only nnU-Net's candidates and its rule.
        preset: The name of a preset that replaces the one in `protocol`.
        manifest: A CSV or .xlsx file that lists or selects cases, with their patients.
        splits: nnU-Net's splits_final.json, if it is not beside the references.
        jobs: The number of worker processes. None chooses it automatically.
        progress: A callback that receives the number of finished cases and the total, in each of
            three passes.

    Returns:
        The content of tuning.json. Its `protocol` is the tuned one, which `apply` takes.

    Raises:
        ProtocolError: If `protocol`, `preset` or `metric` is invalid.
        UsageError: If the files cannot be paired, no case can be scored, or `out` is unusable.

    Example:
        >>> import segeval
        >>> tuning = segeval.tune("sample_data/model_a", "sample_data/references")
        >>> sorted(tuning["held_out"])
        ['after', 'before']
    """
    return run_tuning(
        predictions,
        references,
        protocol,
        out=out,
        metric=metric,
        nnunet=nnunet,
        preset=preset,
        manifest=manifest,
        splits=splits,
        jobs=jobs,
        progress=progress,
    ).to_dict()


def _get_model_paths(predictions: Models) -> dict[str, Path]:
    """Map each model's name to its path. A single path is named after its last component."""
    if not isinstance(predictions, Mapping):
        return {Path(predictions).name: Path(predictions)}
    if not predictions:
        raise UsageError("predictions is empty. Give at least one model.")
    return {name: Path(path) for name, path in predictions.items()}


def run_tuning(
    predictions: Models,
    references: PathLike,
    protocol: ProtocolLike,
    *,
    out: PathLike | None,
    metric: str,
    nnunet: bool,
    preset: str | None,
    manifest: PathLike | None,
    splits: PathLike | None,
    jobs: int | None,
    progress: Progress | None,
) -> Tuning:
    """Implement `tune`, with the same parameters, and return its result as a `Tuning`."""
    workers, model_paths = WorkerOptions(jobs), _get_model_paths(predictions)
    original = protocols.remove_processing(load_protocol(protocol, preset=preset))
    restricted = protocols.restrict_to_mask_metrics(original, metric)
    cohorts = {
        name: load_cohort(path, references, restricted, manifest, splits)
        for name, path in model_paths.items()
    }
    for cohort in cohorts.values():
        require_scorable(*cohort)
    cases = [case for cohort, _ in cohorts.values() for case in cohort.cases]
    with _open_tuning_directory(out, protocol) as directory:
        with workers.start_executor(cases) as executor:
            models = _score_raw_predictions(cohorts, executor, progress)
            setup = SearchSetup.from_models(models, nnunet)
            result = run_search(setup, executor, progress)
        tuning = Tuning(
            summarise_search(setup, result),
            protocols.restore_analysis(setup.build_tuned_protocol(result.choice), original),
            _collect_findings(models),
            _collect_fixes(models),
        )
        if directory:
            redacted = replace(tuning, findings=_collect_findings(models, is_redacted=True))
            protocol_text = PROTOCOL_HEADING + format_yaml(tuning.protocol)
            directory.write_text(output_files.PROTOCOL, protocol_text)
            directory.write_text(output_files.TUNING, format_json(redacted.to_dict()))
    return tuning


def _open_tuning_directory(
    out: PathLike | None, protocol: ProtocolLike
) -> AbstractContextManager[OutputDirectory | None]:
    """Open `out`, if it is set. Raises `UsageError` if its protocol.yaml is the input `protocol`."""
    if out is None:
        return nullcontext()
    output_files.validate_output_paths(
        [Path(out, output_files.PROTOCOL)], [get_protocol_path(protocol)]
    )
    return open_study_directory(Path(out), [output_files.PROTOCOL, output_files.TUNING])


def _score_raw_predictions(
    cohorts: Mapping[str, tuple[Cohort, Protocol]], executor: Executor, progress: Progress | None
) -> dict[str, ScoredModel]:
    """Resolve and score each model of `cohorts`. Raises `UsageError` if none has a score."""
    resolved = [Model(*model) for model in resolve_from_all_files(list(cohorts.values()), executor)]
    models = dict(zip(cohorts, score_models(resolved, executor, None, progress), strict=True))
    if not any(has_scores(model.results.statistics) for model in models.values()):
        errors = (f.message for f in _collect_findings(models) if f.level == "error")
        cause = next(errors, "No file has a structure.")
        raise UsageError(f"No case could be scored. {cause}", *_collect_fixes(models))
    return models


def _collect_fixes(models: Mapping[str, ScoredModel]) -> list[SuggestedFix]:
    return [fix for model in models.values() for fix in model.results.fixes]


def _collect_findings(
    models: Mapping[str, ScoredModel], *, is_redacted: bool = False
) -> list[Finding]:
    """List the distinct findings of `models`, prefixed by the model's name unless all have them."""
    findings_by_model: dict[str, Sequence[Finding]] = {}
    for name, (_, _, results) in models.items():
        findings_by_model[name] = results.findings
        if is_redacted:
            findings_by_model[name] = redact_findings(results.findings, results.locations)
    return merge_findings(findings_by_model)


def apply(
    predictions: Models,
    protocol: ProtocolLike,
    out: PathLike,
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write post-processed or ensembled masks, each in its input's format, grid and label numbers.

    No references are needed. Cases that are up to date in `out` are skipped. A bad file raises
    nothing: it gets a finding, and `complete` is False.

    Args:
        predictions: A directory, file or pattern, or a mapping from model name to one.
        protocol: The protocol that `tune` wrote, or any with `postprocess` or `ensemble`.
        out: The directory for the masks. It must hold no input.
        jobs: The number of worker processes. None chooses it automatically.
        progress: A callback that receives the number of finished cases and the total.

    Returns:
        A dictionary with `complete`, the lists of cases `written`, `changed` (by post-processing,
        among the written) and `resumed`, and `findings`.

    Raises:
        ProtocolError: If `protocol` is invalid.
        UsageError: If the models do not fit the protocol's `ensemble`, or `out` is unusable.
    """
    return run_application(predictions, protocol, out, jobs, progress).to_dict()


def run_application(
    predictions: Models,
    protocol: ProtocolLike,
    out: PathLike,
    jobs: int | None,
    progress: Progress | None,
) -> Applied:
    """Implement `apply`, with the same parameters, and return its result as an `Applied`."""
    loaded = load_protocol(protocol)
    loaded = with_table_numbers(loaded, loaded.reference.names or {})
    protocols.require_applicable(loaded)
    restricted = protocols.remove_reference_keys(loaded)
    model_paths = select_models(_get_model_paths(predictions), restricted)
    return apply_protocol(model_paths, restricted, Path(out), jobs, progress)
