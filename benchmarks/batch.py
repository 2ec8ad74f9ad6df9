"""Time a batch of 64 small 2-D masks beside MONAI, on one core: python benchmarks/batch.py"""

import generated
import numpy as np
import torch
from monai import metrics
from speed import measure_best_time, use_one_core

import segeval

CLASS_COUNT = 3


def main():
    use_one_core()
    torch.set_num_threads(1)
    predictions, references = (
        torch.tensor(
            np.array(
                [
                    generated.make_ellipsoids(
                        (128, 128, 1), CLASS_COUNT, 2 * n, jitter, (0.08, 0.2)
                    )[..., 0]
                    for n in range(64)
                ]
            )
        ).long()
        for jitter in (1.0, 0)
    )
    evaluator = segeval.Evaluator({"metrics": ["dice", "hd95"]})

    def run_segeval():
        evaluator.reset()
        evaluator.update(predictions, references, (1, 1))
        return evaluator.compute()

    def run_monai():
        sides = [
            torch.nn.functional.one_hot(x, CLASS_COUNT + 1).movedim(-1, 1)
            for x in (predictions, references)
        ]
        return metrics.compute_dice(*sides), metrics.compute_hausdorff_distance(
            *sides, percentile=95
        )

    (segeval_seconds, results) = measure_best_time(run_segeval)
    (monai_seconds, (_, hd95)) = measure_best_time(run_monai)
    is_finite = np.isfinite(hd95.numpy())
    np.testing.assert_allclose(
        results.table.column("hd95")[is_finite], hd95.numpy()[is_finite], atol=1e-4
    )
    print(
        f"segeval {segeval_seconds:.3f} s, MONAI {monai_seconds:.3f} s: "
        f"{monai_seconds / segeval_seconds:.1f}×"
    )


if __name__ == "__main__":
    main()
