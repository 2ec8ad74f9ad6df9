"""Probing the files of one source in workers: a sample of them, or all."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from segeval.autoconfig.decision import Resolution, Source
from segeval.dataset.case import Case, OpenedSide
from segeval.dataset.probes import FileProbe, probe_header, probe_values
from segeval.errors import InputError, UsageError
from segeval.execution.dispatch import Executor
from segeval.io.files import annotate_errors
from segeval.io.image import Image
from segeval.io.value_profile import is_bright
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol

_SAMPLE_SIZE = 8


class ProbeRequest(NamedTuple):
    """How to probe the files of one source."""

    side: Side
    protocol: Protocol
    needs_labels: bool  # a decision may depend on the labels of an ordinary label map
    min_label_count: int | None  # reading may stop after this many labels; None reads all

    @classmethod
    def create(cls, source: Source, resolution: Resolution, is_exhaustive: bool) -> ProbeRequest:
        """Return the cheapest request that gives the detectors of `source` what they need."""
        side = Side.PREDICTION if source == Source.MODEL else Side.REFERENCE
        rules = resolution.protocol.get_side_rules(side)
        needs_scale = rules.is_soft and not rules.scale
        if source == Source.SHARED:
            return cls(side, resolution.protocol, False, 1)
        if source == Source.REFERENCES:
            needs_labels = resolution.may_be_binary
        else:
            needs_labels = resolution.foreground is not None and not rules.is_soft
        # Two labels show that the references are not binary, whatever follows them.
        limit = 2 if source == Source.REFERENCES and not needs_scale else None
        return cls(
            side, resolution.protocol, needs_labels or needs_scale, limit if is_exhaustive else 1
        )


def probe_opened(opened: OpenedSide, request: ProbeRequest, case_name: str = "") -> FileProbe:
    """Probe the header of `opened`, and its values if a detector may need them."""
    with annotate_errors(opened.error_prefix):
        header, image = probe_header(opened, request.side, case_name), opened.source
    if not isinstance(image, Image) or image.segments:
        return header
    has_channels = image.channels > 1
    is_prediction = request.side == Side.PREDICTION
    if has_channels and is_prediction and (opened.is_logits or request.protocol.prediction.is_soft):
        return header
    if header.is_raster or (has_channels and (request.needs_labels or not is_prediction)):
        request = request._replace(needs_labels=True, min_label_count=None)
    if not request.needs_labels:
        return header
    with annotate_errors(opened.error_prefix):
        return probe_values(header, image, request.protocol, request.min_label_count)


def _probe_case(request: ProbeRequest, case: Case) -> tuple[str, FileProbe | str | None]:
    """Return the case's name with its probe, None for a bad file, or the repr of an internal error.

    An internal error is returned, not raised, so that it fails only this case. See
    `CohortResolver._apply_detectors`.
    """
    try:
        if request.side == Side.REFERENCE:
            opened = case.open_reference(request.protocol)
        else:
            opened = case.open_prediction(None, request.protocol)
        with suppress(InputError):  # scoring reports bad values; the header is still usable
            return case.name, probe_opened(opened, request, case.name)
        with annotate_errors(opened.error_prefix):
            return case.name, probe_header(opened, request.side, case.name)
    except InputError:
        return case.name, None
    except UsageError:
        raise
    except Exception as error:
        return case.name, repr(error)


@dataclass
class Prober:
    """Probes the file of `source` in each of `cases`. A file that fails affects only its case."""

    source: Source
    cases: Sequence[Case]
    executor: Executor
    is_exhaustive: bool
    has_failures: bool = False  # some file could not be opened
    internal_errors: dict[str, str] = field(default_factory=dict)  # by case name

    def probe_files(self, resolution: Resolution) -> list[FileProbe]:
        """Return the probes of the readable files: all if `is_exhaustive`, and otherwise a sample."""
        request = ProbeRequest.create(self.source, resolution, self.is_exhaustive)
        cases = self.executor.resolve_worker_paths(self.cases)
        if self.is_exhaustive:
            return self._probe_cases(cases, request)
        # An empty file is no evidence, so batches double in size until one has a label.
        probes, start = list[FileProbe](), 0
        while start < len(cases) and all(p.values and p.values.is_empty for p in probes):
            probes += self._probe_cases(cases[start : 2 * start + 1], request)
            start = 2 * start + 1
        if any(p.is_raster or (p.values and is_bright(p.values.maximum)) for p in probes):
            remaining = cases[start:]
            stride = len(remaining) // (_SAMPLE_SIZE - 1) + 1
            probes += self._probe_cases(remaining[stride - 1 :: stride], request)
        return probes

    def _probe_cases(self, cases: Sequence[Case], request: ProbeRequest) -> list[FileProbe]:
        """Return the successful probes of `cases`, sorted by case name, and record the failures."""
        work = partial(_probe_case, request)
        outcomes = dict(self.executor.run(work, cases, lambda case, _: (case.name, None)))
        self.has_failures |= not all(isinstance(o, FileProbe) for o in outcomes.values())
        self.internal_errors |= {name: o for name, o in outcomes.items() if isinstance(o, str)}
        return [o for _, o in sorted(outcomes.items()) if isinstance(o, FileProbe)]
