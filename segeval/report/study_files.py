"""The files that `compare` and `agreement` write."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from segeval.analysis.rater_pairs import CONSENSUS_METHODS
from segeval.csv_files import format_csv
from segeval.protocol.yaml_text import format_yaml
from segeval.report import methods, paper_tables
from segeval.report.agreement_claims import build_claim_tables, build_subgroup_tables
from segeval.report.metadata_table import list_metadata_keys
from segeval.report.paper_files import render_comparison_paper, render_paper_files
from segeval.results.studies import Agreement, Comparison, ModelAmongRaters, ModelRow, Study
from segeval.storage.codec import encode_document
from segeval.storage.json_text import format_json
from segeval.storage.output_directory import OutputDirectory
from segeval.storage.output_files import AGREEMENT, COMPARISON, CONSENSUS, REPORT, TOLERANCES
from segeval.storage.result_files import PROTOCOL_HEADING
from segeval.storage.volumes import escape_file_name

_PAIR_COLUMNS = ("a", "b", "structure", "metric")
_TEST_COLUMNS = (
    *_PAIR_COLUMNS,
    "n",
    "mean_a",
    "mean_b",
    "difference",
    "ci_low",
    "ci_high",
    "p",
    "p_holm",
)
_STATISTIC_COLUMNS = ("n", "mean", "std", "median", "ci_low", "ci_high")
_CEILING_COLUMNS = ("structure", "metric", *_STATISTIC_COLUMNS, "rater_min", "rater_max")
_MODEL_COLUMNS = tuple(field.name for field in fields(ModelAmongRaters))
_RANK_COLUMNS = (
    "scheme",
    "model",
    "rank",
    "rank_low",
    "rank_high",
    "kendall_tau",
    "unscored_cases",
)


def render_comparison_files(study: Comparison) -> dict[str, str]:
    """Return the text of each output file of a comparison, by file name."""
    changed = [
        (*_get_cells(row, _PAIR_COLUMNS), *case) for row in study.pairs for case in row.changed_most
    ]
    ranks = [
        (
            scheme,
            *_get_cells(row, _RANK_COLUMNS[1:5]),
            ranking.kendall_tau["median"],
            study.unscored[row.model],
        )
        for scheme, ranking in study.rankings.items()
        for row in ranking.models
    ]
    return {
        "comparison.csv": _render_csv([*study.pairs, *study.macro_pairs], _TEST_COLUMNS),
        "subgroups.csv": _render_subgroups(study, ["pairs", "macro_pairs"], _TEST_COLUMNS),
        "wins.csv": _render_csv(study.pairs, (*_PAIR_COLUMNS, "wins_b", "ties", "losses_b")),
        "changed_most.csv": format_csv((*_PAIR_COLUMNS, "case", "value_a", "value_b"), changed),
        "ranking.csv": format_csv(_RANK_COLUMNS, ranks),
        "leaderboard.csv": _render_leaderboard(study),
        "models.csv": _render_csv(study.models, [field.name for field in fields(ModelRow)]),
        **render_comparison_paper(study),
        COMPARISON: _render_json(study),
    }


def _render_leaderboard(study: Comparison) -> str:
    """Return leaderboard.csv: a row per model with its rank and the ranked metrics' means."""
    columns = ["rank", "model", "mean_rank", "rank_low", "rank_high"]
    if study.protocol.ranking.scheme == "mean_score":
        columns.insert(2, "score")
    scores = {metric: dict(ranked.means) for metric, ranked in study.ranked_means.items()}
    for row in study.models if len(study.structures) > 1 else ():
        if row.metric in study.ranked_means:
            scores.setdefault(f"{row.metric} {row.structure}", {})[row.model] = row.mean
    metadata = study.metadata or {}
    keys = list_metadata_keys(metadata)
    records = (
        [
            *_get_cells(row, columns),
            *(model_scores[row.model] for model_scores in scores.values()),
            study.unscored[row.model],
            *(metadata[row.model].get(key) for key in keys),
        ]
        for row in study.leaderboard
    )
    header = [*columns, *scores, "unscored_cases", *(f"metadata.{key}" for key in keys)]
    return format_csv(header, records)


def render_agreement_files(study: Agreement) -> dict[str, str]:
    """Return the text of each output file of an agreement study, by file name."""
    tables = [paper_tables.build_ceiling_table(study, study.metrics), *build_claim_tables(study)]
    if study.model is not None:
        tables.append(paper_tables.build_model_rater_table(study, study.metrics))
    tables += build_subgroup_tables(study, study.metrics)
    keys = study.protocol.to_dict()
    declared, structures = keys.pop("structures", {}), {}
    for name, suggested in study.tolerances.items():
        structures[name] = declared.get(name, {}) | {
            k: v for k, v in vars(suggested).items() if v is not None
        }
    return {
        "pairwise.csv": _render_csv(
            study.pairs, ("reference", "rater", "structure", "metric", *_STATISTIC_COLUMNS)
        ),
        "ceiling.csv": _render_csv(study.ceiling, _CEILING_COLUMNS),
        "model.csv": _render_csv(study.model or [], _MODEL_COLUMNS),
        "subgroups.csv": _render_subgroups(study, ["ceiling"], _CEILING_COLUMNS),
        "model_subgroups.csv": _render_subgroups(study, ["model"], _MODEL_COLUMNS),
        TOLERANCES: PROTOCOL_HEADING + format_yaml({"structures": structures or None} | keys),
        **render_paper_files(tables, methods.list_agreement_sentences(study)),
        AGREEMENT: _render_json(study),
    }


def _render_subgroups(
    study: Comparison | Agreement, field_names: Sequence[str], columns: Sequence[str]
) -> str:
    """Return the `columns` of the rows in each subgroup's `field_names`, and the subgroup."""
    records = (
        [*_get_cells(row, columns), group.subgroup, group.value]
        for group in study.subgroups
        for field_name in field_names
        for row in getattr(group, field_name) or ()
    )
    return format_csv([*columns, "subgroup", "value"], records)


def _get_cells(row: Any, columns: Sequence[str]) -> list[Any]:
    return [getattr(row, column) for column in columns]


def _render_csv(rows: Iterable[Any], columns: Sequence[str]) -> str:
    return format_csv(columns, (_get_cells(row, columns) for row in rows))


def _render_json(study: Study) -> str:
    return format_json({"written_by": "segeval"} | encode_document(study))


def write_study(out: OutputDirectory, files: Mapping[str, str]) -> None:
    """Write `files` (name → text) to `out`, and remove any outdated HTML report."""
    out.remove([REPORT])
    for name, text in files.items():
        out.write_text(name, text)


def list_consensus_files(out: OutputDirectory, cases: Sequence[str]) -> list[str]:
    """Return the paths, relative to `out`, that the consensus masks of `cases` may replace."""
    stems = {
        f"{CONSENSUS}/{method}/{escape_file_name(case)}"
        for method in CONSENSUS_METHODS
        for case in cases
    }
    structure_files = [
        name for name in out.list_recorded_files(CONSENSUS) if name.rpartition("/")[0] in stems
    ]
    return sorted([*(f"{stem}.nii.gz" for stem in stems), *structure_files])


def install_consensus(out: OutputDirectory, staging: Path | None) -> None:
    """Move the consensus masks from `staging` into `out`, and remove the stale ones."""
    masks = {}
    if staging:
        masks = {
            f"{CONSENSUS}/{p.relative_to(staging).as_posix()}": p
            for p in sorted(staging.rglob("*.nii.gz"))
        }
    out.require_replaceable(masks)
    out.remove(name for name in out.list_recorded_files(CONSENSUS) if name not in masks)
    for name, path in masks.items():
        out.write(name, partial(shutil.move, path))
