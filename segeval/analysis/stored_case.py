"""Reloading of a scored case from the input files that its results record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from segeval.aggregation.summary import InputFile
from segeval.dataset.case import RATER, Case, compute_content_hash, format_rater_key
from segeval.errors import InputError
from segeval.io.image import FRAME
from segeval.masks.segmentation import Side
from segeval.metrics.pair import Pair
from segeval.protocol.loading import with_keys
from segeval.results.results import Results
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.reader import CaseReader
from segeval.scoring.resolved_protocol import (
    BINARY_FOREGROUND_VALUES,
    BINARY_NAME,
    ResolvedProtocol,
)
from segeval.storage.migrations import VERSION1_BINARY_STRUCTURE


@dataclass(frozen=True)
class StoredCase:
    """The recorded input files of one case, and their current paths."""

    name: str
    recorded_files: Mapping[str, InputFile | None]  # by role: prediction, reference, image, ...
    current_paths: Mapping[str, Path | None]  # by role; None if the file was not found
    resolved_protocol: ResolvedProtocol
    row_names: Mapping[str, str]  # name in the results → name in the `AlignedCase`, if different
    frame: int | None = None  # index into a time series
    fingerprint: str | None = None  # of the reference as it was scored

    @classmethod
    def from_results(cls, results: Results, name: str) -> StoredCase:
        """Locate the input files of case `name` in `results`, without reading them."""
        provenance = results.statistics.provenance
        recorded_files, rows = (provenance.inputs or {}).get(name, {}), provenance.structure_rows
        resolved_protocol = ResolvedProtocol(
            results.protocol,
            results.statistics.length_unit,
            provenance.by_name,
            provenance.reference_names or {},
            rater_settings=provenance.rater_settings or {},
        )
        if VERSION1_BINARY_STRUCTURE in rows.values():
            protocol = with_keys(
                results.protocol, structures={BINARY_NAME: list(BINARY_FOREGROUND_VALUES)}
            )
            resolved_protocol, rows = (
                replace(resolved_protocol, protocol=protocol),
                dict.fromkeys(rows, BINARY_NAME),
            )
        current_paths = {
            side: next(
                filter(Path.exists, _generate_candidate_paths(results, name, side, file)), None
            )
            for side, file in recorded_files.items()
            if file
        }
        frames, index = results.table.case_columns.get(FRAME), results.table.cases.index(name)
        frame = (
            int(frames[index])
            if frames and frames[index] and results.protocol.cases.frames
            else None
        )
        return cls(
            name,
            recorded_files,
            current_paths,
            resolved_protocol,
            rows,
            frame,
            provenance.reference_fingerprints[name],
        )

    @property
    def paths(self) -> list[Path]:
        """The current paths of the input files that still exist."""
        return list(filter(None, self.current_paths.values()))

    def get_pair(self, aligned_case: AlignedCase, structure: str) -> Pair:
        """Return the masks of `structure`, by its name in the results, from `aligned_case`."""
        return aligned_case.build_pair(self.row_names.get(structure, structure))

    def reload_case(self) -> AlignedCase:
        """Read the `AlignedCase` again.

        Raises InputError if there is no prediction, a file has moved or changed since the run, or the
        two sides are on different grids.
        """
        if not self.recorded_files.get(Side.PREDICTION):
            raise InputError("There is no prediction file.")
        return require_same_grid(self.open_reader()[0].aligned_case)

    def open_reader(self, *, with_prediction: bool = True) -> tuple[CaseReader, list[Path]]:
        """Verify the files against their recorded hashes.

        Returns a `CaseReader` and all input paths. Raises InputError if a file has moved or
        changed.
        """
        for side, file in self.recorded_files.items():
            if (
                file
                and not self.current_paths[side]
                and (with_prediction or side != Side.PREDICTION)
            ):
                raise InputError(f"The {side} {Path(file.path).name} has moved since the run.")
        prediction = self.current_paths.get(Side.PREDICTION)
        reference = self.current_paths.get(Side.REFERENCE)
        if not reference:
            raise InputError("These results were not made from files.")
        case = Case(
            self.name,
            prediction,
            reference,
            image=self.current_paths.get("image"),
            region=self.current_paths.get("region"),
            raters={
                side.removeprefix(RATER): path
                for side, path in self.current_paths.items()
                if path and side.startswith(RATER)
            },
            frame=self.frame,
        )
        reader = CaseReader(case, self.resolved_protocol)
        headers = {
            str(side): (getattr(case, side), reader.get_header(side))
            for side in (Side if with_prediction else [Side.REFERENCE])
        }
        for name, path in case.raters.items():
            headers[format_rater_key(name)] = (
                path,
                CaseReader(
                    case.with_rater_reference(name), self.resolved_protocol.get_rater_protocol(name)
                ).reference_header,
            )
        for side, (path, header) in headers.items():
            file = self.recorded_files[side]
            if file and compute_content_hash(path, header.source) != file.sha256:
                raise InputError(f"The {side} {Path(file.path).name} has changed since the run.")
        if case.region and reader.reference.fingerprint != self.fingerprint:
            raise InputError(f"The region {case.region.name} has changed since the run.")
        data_files = [file for _, header in headers.values() for file in header.source.data_files]
        return reader, [*self.paths, *data_files]


def require_same_grid(aligned_case: AlignedCase) -> AlignedCase:
    """Return `aligned_case`, or raise InputError if its two sides are on different grids."""
    if aligned_case.prediction_voxel_ml:
        raise InputError("The two sides are on different grids.")
    return aligned_case


def _generate_candidate_paths(
    results: Results, case: str, side: str, file: InputFile
) -> Iterator[Path]:
    """Yield the recorded path of `file`, then its possible paths if it was moved with `results`."""
    if (locations := results.locations) and (path := locations.files.get(case, {}).get(side)):
        yield Path(locations.directory, path)
    yield from (
        directory / file.path
        for directory in (results.directory.absolute().parents if results.directory else ())
    )
    yield Path(file.path)
