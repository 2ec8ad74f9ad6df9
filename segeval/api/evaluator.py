"""Incremental scoring of batches in a training loop."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from segeval.api.arguments import load_scorable_protocol
from segeval.api.batches import list_batch_cases
from segeval.api.pairs import ScoredPair, group_small_pairs, join_pairs, read_pair, score_pairs
from segeval.dataset.memory_case import share_device_batches
from segeval.errors import SegevalError, UsageError, format_count
from segeval.execution.scheduling import count_cores
from segeval.execution.thread_pool import ForkSafeThreadPool
from segeval.findings import Code, Finding
from segeval.io.devices import to_numpy
from segeval.io.files import get_stem
from segeval.io.metatensors import list_patch_identities
from segeval.protocol.loading import ProtocolLike
from segeval.protocol.parts import compute_scoring_hash
from segeval.results.assembly import CohortContext, assemble_results
from segeval.results.results import Results
from segeval.storage.locations import redact_findings
from segeval.threads import use_threads

_MAX_THREADS = 4
_MAX_PENDING_CASES = 16  # in addition to the latest batch


class _Batch(NamedTuple):
    """A batch whose scores are not yet collected. `names` and `sources` are by case."""

    batch_index: int
    names: list[str] | None
    sources: list[tuple[str, bytes] | None]  # as `ScoredPair.source`
    scores: list[Future[list[ScoredPair]]]  # one per group of cases


class Evaluator:
    """Scores batches incrementally, as in a training loop.

    It keeps only the scores, never the volumes, and can be pickled. `len()` is its case count.

    Args:
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`. None uses the
            defaults.
        preset: The name of a preset that replaces the one in `protocol`.
        channel_axis: The channel axis of predictions that hold logits or probabilities. It is 1 for
            PyTorch batches, and for a list of cases, which counts as if stacked. None means that
            predictions hold labels.

    Raises:
        ProtocolError: If `protocol` or `preset` is invalid.
        UsageError: If a plug-in metric of `protocol` is not loaded.

    Example:
        >>> import numpy as np
        >>> import segeval
        >>> batch = np.ones((2, 8, 8), np.uint8)
        >>> evaluator = segeval.Evaluator({"metrics": ["dice"]})
        >>> evaluator.update(batch, batch, spacing=(1, 1))
        >>> evaluator.compute().flat()["dice"]
        1.0
    """

    def __init__(
        self,
        protocol: ProtocolLike = None,
        *,
        preset: str | None = None,
        channel_axis: int | None = None,
    ) -> None:
        self.protocol = load_scorable_protocol(protocol, preset)
        self.channel_axis = channel_axis
        self._threads: ForkSafeThreadPool | None = None
        self._pending_batches: deque[_Batch] = deque()
        self.reset()

    def __len__(self) -> int:
        return len(self._named) + len(self._unnamed) + self._pending_case_count

    def __getstate__(self) -> dict[str, Any]:
        self._collect_batches()
        return vars(self) | {"_threads": None}

    @property
    def _pending_case_count(self) -> int:
        return sum(len(batch.sources) for batch in self._pending_batches)

    def reset(self) -> None:
        """Discard all cases, and restart the batch index at 0."""
        self._named: dict[str, ScoredPair] = {}
        self._unnamed: list[ScoredPair] = []
        self._pending_batches, self._batch_count = deque(), 0

    def update(
        self,
        prediction: Any,
        reference: Any,
        spacing: Any = None,
        *,
        names: Sequence[str] | str | None = None,
        channel_axis: int | None = None,
    ) -> None:
        """Read a batch, or one case, and score it in background threads.

        The arrays may be reused as soon as this returns. A batch that fails is discarded whole, and
        the error names its index, from 0.

        Args:
            prediction: An array or tensor with or without a leading batch axis, an image, or a list
                of cases.
            reference: The references of the same cases.
            spacing: The voxel size in mm along each spatial axis, for all cases or one row per
                case. Its length distinguishes a batch of 2-D masks from one volume.
            names: One unique id per case. None numbers the cases, or names MONAI tensors after
                their files.
            channel_axis: Overrides the evaluator's `channel_axis` for this batch.

        Raises:
            InputError: If the shapes or `spacing` are invalid or ambiguous.
            UsageError: If `names` has the wrong length, or repeats a name since the last `reset`.
            MetricError: If a user-defined metric failed on an earlier batch. This call's batch is
                kept.
        """
        batch_index, self._batch_count = self._batch_count, self._batch_count + 1
        axis = self.channel_axis if channel_axis is None else channel_axis
        if spacing is None and isinstance(self.protocol.geometry.spacing, tuple):
            spacing = self.protocol.geometry.spacing
        with _annotate_batch_errors(batch_index):
            cases = share_device_batches(
                list(list_batch_cases(prediction, reference, spacing, axis))
            )
            ids = None if names is None else self._validate_names(names, len(cases))
            cases = [replace(c, name=n) for c, n in zip(cases, ids, strict=True)] if ids else cases
            groups = group_small_pairs([read_pair(case, self.protocol) for case in cases])
        if not self._threads:
            # A user-defined metric may not be thread-safe.
            is_thread_safe = not any(metric.source for metric in self.protocol.definitions.values())
            self._threads = ForkSafeThreadPool(
                min(count_cores(), _MAX_THREADS) if is_thread_safe else 1
            )
        with use_threads(count_cores() // max(len(groups), 1)):
            futures = [
                self._threads.submit(partial(copy_context().run, score_pairs, group))
                for group in groups
            ]
        self._pending_batches.append(
            _Batch(batch_index, ids, list_patch_identities(reference, len(cases)), futures)
        )
        self._collect_batches(
            max_pending_cases=_MAX_PENDING_CASES + len(cases), min_pending_batches=1
        )

    def _validate_names(self, names: Sequence[str] | str, case_count: int) -> list[str]:
        """Return `names` as strings. Raises UsageError unless they are `case_count` unique, unused names."""
        ids = [str(to_numpy(name)) for name in ([names] if isinstance(names, str) else names)]
        pending_names = {name for batch in self._pending_batches for name in batch.names or ()}
        if not len(set(ids)) == len(ids) == case_count or any(
            n in self._named or n in pending_names for n in ids
        ):
            raise UsageError(
                f"Give {format_count(case_count, 'name')} that were not used since the last "
                f"reset(), not {ids}."
            )
        return ids

    def _collect_batches(self, max_pending_cases: int = 0, min_pending_batches: int = 0) -> None:
        """Store finished batches, and block until at most `max_pending_cases` cases are pending.

        The newest `min_pending_batches` batches are never collected.
        """
        while len(self._pending_batches) > min_pending_batches and (
            self._pending_case_count > max_pending_cases
            or all(future.done() for future in self._pending_batches[0].scores)
        ):
            batch_index, names, sources, futures = self._pending_batches[0]
            wait(futures)  # an interrupt here must not lose the batch
            self._pending_batches.popleft()
            with _annotate_batch_errors(batch_index):
                scored = [pair for future in futures for pair in future.result()]
            pairs = [p._replace(source=source) for p, source in zip(scored, sources, strict=True)]
            if names is None:
                self._unnamed += pairs
            else:
                self._named.update(zip(names, pairs, strict=True))

    def merge(self, *others: Evaluator) -> Self:
        """Add the cases of other evaluators, such as those of other ranks.

        A case that two evaluators hold counts once if it has a name or comes from a MONAI tensor.

        Args:
            others: The evaluators whose cases to add.

        Returns:
            This evaluator.

        Raises:
            UsageError: If the protocols score differently, or one name has two different
                references.
        """
        for other in others:
            if not isinstance(other, Evaluator):
                raise UsageError("merge() takes evaluators. Unpack a list of them with *.")
            if compute_scoring_hash(other.protocol) != compute_scoring_hash(self.protocol):
                raise UsageError("Evaluators with different protocols cannot be merged.")
            self._collect_batches()
            other._collect_batches()
            named_duplicates = {
                name: _resolve_duplicate_case(name, self._named[name], other._named[name])
                for name in self._named.keys() & other._named.keys()
            }
            self._named |= other._named | named_duplicates
            duplicate_ids = _get_unique_case_ids(self._unnamed) & _get_unique_case_ids(
                other._unnamed
            )
            self._unnamed = self._unnamed + [
                pair
                for pair in other._unnamed
                if (pair.source, pair.scores.fingerprint) not in duplicate_ids
            ]
        return self

    def compute(self) -> Results:
        """Wait for pending batches, and summarise all cases since the last `reset`.

        Returns:
            `Results` with the same scores as `segeval.run` gives for these cases.

        Raises:
            UsageError: If there are no cases, or they imply conflicting structures or length units.
            MetricError: If a user-defined metric failed on a pending batch.
        """
        self._collect_batches()
        if not len(self):
            raise UsageError("There is nothing to compute. Call update() first.")
        pairs = dict(_assign_case_names(self._unnamed, self._named)) | self._named
        scores, resolution = join_pairs(pairs)
        context = CohortContext(label_names=resolution.predicted_names)
        results = assemble_results(scores, resolution.build_protocol(), context)
        return results.replace_statistics(findings=redact_findings(results.findings, None))


@contextmanager
def _annotate_batch_errors(batch_index: int) -> Iterator[None]:
    """Prefix any SegevalError raised in the block with `batch_index`."""
    try:
        yield
    except SegevalError as error:
        raise type(error)(f"Batch {batch_index}: {error.cause}", *error.fixes) from error.__cause__


def _get_unique_case_ids(pairs: list[ScoredPair]) -> set[tuple[object, str | None]]:
    """Return the `(source, fingerprint)` keys that occur once in `pairs`.

    Repeated keys identify no case: all empty slices of one tensor share a key.
    """
    counts = Counter((pair.source, pair.scores.fingerprint) for pair in pairs if pair.source)
    return {identity for identity, count in counts.items() if count == 1}


def _assign_case_names(
    pairs: list[ScoredPair], reserved_names: Collection[str]
) -> Iterator[tuple[str, ScoredPair]]:
    """Yield `(name, pair)`, named by file stem. A repeated, reserved or empty stem gets an index."""
    stems = [get_stem(Path(pair.source[0] if pair.source else "")) for pair in pairs]
    counts = Counter([*stems, *reserved_names, ""])
    for index, (stem, pair) in enumerate(zip(stems, pairs, strict=True)):
        yield stem if counts[stem] == 1 else f"{stem}#{index:06}", pair


def _resolve_duplicate_case(name: str, first: ScoredPair, duplicate: ScoredPair) -> ScoredPair:
    """Return `first`, with a warning if `duplicate` has other scores. Raise if the references differ."""
    scores = first.scores
    if scores.fingerprint != duplicate.scores.fingerprint:
        raise UsageError(f"Two different cases are named '{name}'. Give each a unique name.")
    if np.array_equal(scores.rows.values, duplicate.scores.rows.values, equal_nan=True):
        return first
    # Inference on a GPU need not be deterministic, so this is only a warning.
    message = "Two ranks scored it differently, against the same reference. The first counts."
    findings = [*scores.findings, Finding("warning", Code.REPEATED_CASE, message)]
    return first._replace(scores=replace(scores, findings=findings))
