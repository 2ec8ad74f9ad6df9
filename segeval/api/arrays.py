"""Scoring one pair of arrays, tensors or images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from segeval.api.arguments import load_scorable_protocol
from segeval.api.batches import broadcast_spacing
from segeval.api.pairs import read_pair, score_pairs
from segeval.dataset.memory_case import MemoryCase
from segeval.execution.scheduling import count_cores
from segeval.findings import Finding
from segeval.protocol.loading import ProtocolLike
from segeval.results.assembly import CohortContext, assemble_single_case
from segeval.threads import use_threads


class Scores(dict[str, dict[str, Any]]):
    """Maps each structure to its `status`, metrics, counts and volumes, with None if undefined."""

    findings: list[Finding]


def evaluate(
    prediction: Any,
    reference: Any,
    spacing: Sequence[float] | None = None,
    protocol: ProtocolLike = None,
    *,
    preset: str | None = None,
    channel_axis: int | None = None,
) -> Scores:
    """Score one prediction against one reference, with exactly the command line's numbers.

    Args:
        prediction: A NumPy array in any memory order, a PyTorch or CuPy tensor, a nibabel or
            SimpleITK image, or the path of a file or of a directory with one file per structure. A
            tensor on a GPU is run-length encoded there.
        reference: The reference, of any of the same types.
        spacing: The voxel size in mm along each array axis, in axis order. Not needed for files,
            images and MONAI tensors, or for overlap metrics.
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`. None uses the
            defaults.
        preset: The name of a preset that replaces the one in `protocol`.
        channel_axis: The channel axis of `prediction` if it holds logits or probabilities.

    Returns:
        A dictionary from structure name to its row of cases.csv: `status`, metrics, counts and
        volumes, with None for an undefined value. Its `findings` attribute lists the findings.

    Raises:
        InputError: If an input cannot be read, or the two cannot be compared.
        ProtocolError: If `protocol` or `preset` is invalid.
        UsageError: If a plug-in metric of `protocol` is not loaded.
        MetricError: If a user-defined metric raises or returns an invalid value.

    Example:
        >>> import numpy as np
        >>> reference = np.zeros((12, 12, 12), np.uint8)
        >>> reference[2:6, 2:6, 2:6] = 1
        >>> scores = evaluate(np.roll(reference, 1, axis=2), reference, spacing=(0.8, 0.8, 2.5))
        >>> scores["1"]["dice"], scores["1"]["hd95"]
        (0.75, 2.5)
    """
    voxel_spacing = None if spacing is None else broadcast_spacing(spacing, 1)[0]
    case = MemoryCase.from_objects(prediction, reference, voxel_spacing, channel_axis)
    with use_threads(count_cores()):
        (pair,) = score_pairs([read_pair(case, load_scorable_protocol(protocol, preset))])
    rows, findings = assemble_single_case(
        pair.scores,
        pair.resolved_protocol,
        CohortContext(label_names=pair.resolved.predicted_names),
    )
    scores = Scores(rows)
    scores.findings = findings
    return scores
