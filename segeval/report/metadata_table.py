"""The table of the compared models' `metadata`."""

from __future__ import annotations

from collections.abc import Mapping

from segeval.analysis.checkpoints import parse_metadata_numbers
from segeval.report.markup import PaperTable


def list_metadata_keys(metadata: Mapping[str, Mapping[str, str]]) -> list[str]:
    """List the keys of `metadata` (model → key → value) in order of first appearance."""
    return list(dict.fromkeys(key for values in metadata.values() for key in values))


def build_metadata_table(metadata: Mapping[str, Mapping[str, str]]) -> PaperTable:
    """Return a row per model of `metadata`, in training order if it has epochs or steps."""
    keys = list_metadata_keys(metadata)
    rows = [
        [model, *(metadata[model].get(key, "") for key in keys)]
        for model in parse_metadata_numbers(metadata)[1] or metadata
    ]
    return PaperTable("Each model's metadata.", ["model", *keys], rows, 1)
