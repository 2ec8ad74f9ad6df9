"""Resolving pairs that arrive one by one, as arrays or files, with the detectors of a cohort."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from segeval.autoconfig.decision import FileSet, Resolution, Source
from segeval.autoconfig.detectors import apply_detectors
from segeval.autoconfig.probing import ProbeRequest, probe_opened
from segeval.dataset.memory_case import MemoryCase, resolve_input_path
from segeval.dataset.probes import FileProbe
from segeval.errors import InputError, UsageError
from segeval.io.array_objects import is_path
from segeval.io.image import Image
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol
from segeval.scoring.reader import CaseReader
from segeval.scoring.resolved_protocol import ResolvedProtocol

_SOURCES = {Side.REFERENCE: Source.REFERENCES, Side.PREDICTION: Source.MODEL}


class ResolvedPair(NamedTuple):
    """What detection learned of one pair, kept so that several pairs can be resolved together."""

    given: Protocol  # the protocol before detection
    predicted_names: Mapping[int, str]
    probes: dict[Side, FileProbe]


def resolve_pair(case: MemoryCase, protocol: Protocol) -> tuple[CaseReader, ResolvedPair]:
    """Resolve `case` as a single-case cohort. The returned reader keeps the masks read by probing.

    Raises `UsageError` if a side is a file with a time series.
    """
    reader = CaseReader(case, ResolvedProtocol(protocol, protocol.length_unit))
    resolution, probes = Resolution(protocol, protocol.length_unit), {}
    for side, source in _SOURCES.items():

        def probe_files(current: Resolution, side: Side = side) -> list[FileProbe]:
            nonlocal reader
            reader = reader.with_protocol(current.build_protocol())
            probes[side] = _probe_side(reader, side, current)
            return [probes[side]]

        side_input = getattr(case, side)
        path = resolve_input_path(Path(side_input)) if is_path(side_input) else None
        files = FileSet(source, path, [path] if path else [], probe_files)
        resolution = apply_detectors(files, resolution)
        if resolution.protocol.cases.frames and path:
            raise UsageError(f"{path} is a time series, with a case per frame. Use segeval.run.")
    resolved = ResolvedPair(protocol, resolution.predicted_names, probes)
    return reader.with_protocol(resolution.build_protocol()), resolved


def _probe_side(reader: CaseReader, side: Side, resolution: Resolution) -> FileProbe:
    """Probe `side`. A label map is read only once, since `reader` keeps the masks for scoring."""
    opened, rules = reader.open_side(side), resolution.protocol.get_side_rules(side)
    request = ProbeRequest.create(_SOURCES[side], resolution, is_exhaustive=True)
    if isinstance(image := opened.source, Image) and not image.colours:
        is_tensor = not isinstance(opened.error_prefix, Path)
        if side == Side.PREDICTION and rules.is_soft and is_tensor:
            request = request._replace(needs_labels=False)  # avoids copying the tensor
        elif (
            request.needs_labels and not rules.is_soft and (image.channels == 1 or opened.is_logits)
        ):
            with suppress(InputError):  # not a label map; it may be a probability map
                return reader.probe_masks(side)
    return probe_opened(opened, request)


def resolve_probes(pairs: Sequence[ResolvedPair]) -> Resolution:
    """Resolve the probes of all `pairs` together, as a run would resolve their files."""
    protocol = pairs[0].given
    resolution = Resolution(protocol, protocol.length_unit)
    for side, source in _SOURCES.items():
        probes = tuple(pair.probes[side] for pair in pairs if side in pair.probes)
        paths = [probe.path for probe in probes if probe.path]
        root = paths[0] if len(paths) == len(probes) else None
        resolution = apply_detectors(FileSet(source, root, paths, probes=probes), resolution)
    return resolution
