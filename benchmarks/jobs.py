"""Benchmark jobs: each is a protocol and the peer tools that compute the same metrics."""

from functools import partial
from typing import NamedTuple

import peers


class Job(NamedTuple):
    protocol: dict
    peers: dict  # name → (function, the metrics that it defines as the protocol does)
    default_peer_count: int = 3  # how many of `peers` run without --peers
    tolerance: float = 1e-5  # MONAI's scores and some of exacta's are float32


SHARED_METRICS = ("dice", "hd", "hd95", "assd", "nsd")

JOBS = {
    "default": Job(
        {},
        {
            "exacta": (peers.score_with_exacta, SHARED_METRICS),
            "scipy": (peers.score_with_scipy, SHARED_METRICS),
            "deepmind": (peers.score_with_deepmind, ["dice"]),
            "monai": (peers.score_with_monai, ["dice", "hd95"]),
            "medpy": (peers.score_with_medpy, ["dice"]),
        },
    ),
    "deepmind": Job(
        {"preset": "deepmind"},
        {
            "exacta": (partial(peers.score_with_exacta, surface="surfels"), SHARED_METRICS),
            "deepmind": (peers.score_with_deepmind, ["dice", "hd", "hd95", "masd", "nsd"]),
        },
    ),
    "medpy": Job({"preset": "medpy"}, {"medpy": (peers.score_with_medpy, ["dice", "hd95"])}),
    "monai": Job(
        {"preset": "monai"},
        {
            "monai": (
                partial(peers.score_with_monai, all_metrics=True),
                [*SHARED_METRICS, "asd_pred_to_ref"],
            )
        },
    ),
    "brats": Job(
        {
            "preset": "brats2023-gli",
            "structures": {n: list(ids) for n, ids in peers.BRATS_REGIONS.items()},
        },
        {
            "exacta": (peers.score_brats_with_exacta, ["lesion_dice", "lesion_hd95"]),
            "panoptica": (peers.score_brats_with_panoptica, []),
        },
    ),
    "matching": Job(
        {"preset": "panoptica"},
        {
            "exacta": (peers.score_matching_with_exacta, peers.PANOPTIC_METRICS),
            "panoptica": (peers.score_with_panoptica, peers.PANOPTIC_METRICS),
        },
    ),
    # Marching cubes splits quadrilaterals by axis order, so meshes agree only roughly.
    "mesh": Job(
        {"surface": {"method": "mesh"}},
        {
            "exacta": (partial(peers.score_with_exacta, surface="mesh"), ["dice", "assd"]),
            "meshmetrics": (peers.score_with_meshmetrics, ["assd"]),
        },
        tolerance=0.01,
    ),
}
