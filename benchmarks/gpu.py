"""Time tensors that are already on a CUDA device beside exacta and MONAI, and check that the values agree.

    python benchmarks/gpu.py DATA [DATA ...] [--inputs labels,logits] [--peers exacta,monai]

Each DATA directory is as in speed.py. Times are milliseconds per case from tensors to numbers on the host,
the best of up to five passes. `score_with_segeval` waits for each case; `Evaluator` queues them and
blocks only at the end. No tool is limited to one core.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from jobs import JOBS
from speed import check_agreement, list_pairs, measure_best_time, print_heading, print_row

import segeval

LOOP_CASES = 20
MONAI_CASES = 2  # MONAI takes seconds per case


def as_labels(prediction, reference, spacing):
    """Convert a case to C-order int64 CUDA tensors, as argmax and data loaders produce."""
    sides = (np.ascontiguousarray(side, np.int64) for side in (prediction, reference))
    return *(torch.from_numpy(side).cuda() for side in sides), spacing


def as_slices_first(prediction, reference, spacing):
    """Convert a case to CUDA tensors with reversed axes, as in nnU-Net and SimpleITK."""
    return as_labels(prediction.T, reference.T, spacing[::-1])


def as_logits(prediction, reference, spacing):
    """Convert the prediction to random float16 logits whose argmax is the predicted label."""
    labels, reference, _ = as_labels(prediction, reference, spacing)
    shape = int(max(labels.max(), reference.max())) + 1, *labels.shape
    logits = torch.rand(shape, dtype=torch.float16, device="cuda")
    return logits.scatter_(0, labels[None], 2.0), reference, spacing


INPUTS = {"labels": as_labels, "slices-first": as_slices_first, "logits": as_logits}


def get_channel_axis(prediction, reference):
    return 0 if prediction.ndim > reference.ndim else None


def get_predicted_labels(prediction, reference):
    return prediction.argmax(0) if prediction.ndim > reference.ndim else prediction


def score_with_segeval(prediction, reference, spacing):
    axis = get_channel_axis(prediction, reference)
    return segeval.evaluate(prediction, reference, spacing, channel_axis=axis)


def score_with_exacta(prediction, reference, spacing):
    return peers.score_tensors_with_exacta(
        get_predicted_labels(prediction, reference)[None], reference[None], spacing
    )


def score_with_monai(prediction, reference, spacing):
    """Compute Dice and HD95 one label at a time, since one-hot CT volumes can exhaust GPU memory."""
    p, r = get_predicted_labels(prediction, reference)[None], reference[None]
    labels = set(p.unique().tolist()) & set(r.unique().tolist()) - {0}
    return {
        label: peers.score_tensors_with_monai(p == label, r == label, spacing) for label in labels
    }


PEERS = {"exacta": score_with_exacta, "monai": score_with_monai}


def score_each_case(function, cases):
    return {
        (number, str(label)): scores
        for number, case in enumerate(cases)
        for label, scores in function(*case).items()
    }


def score_with_evaluator(cases):
    evaluator = segeval.Evaluator(channel_axis=get_channel_axis(*cases[0][:2]))
    for case in cases:
        evaluator.update(*case)
    return evaluator.compute()


def measure_on_gpu(function, cases, min_repeats=3):
    """Return milliseconds per case, peak GPU MiB beyond the inputs, and `function(cases)`."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    seconds, result = measure_best_time(lambda: function(cases), min_repeats)
    extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return 1000 * seconds / len(cases), extra_bytes / 2**20, result


def compare_with_peers(cases, peer_names):
    evaluate_ms, memory, segeval_scores = measure_on_gpu(
        partial(score_each_case, score_with_segeval), cases
    )
    evaluator_ms = measure_on_gpu(score_with_evaluator, cases * -(-LOOP_CASES // len(cases)))[0]
    cells, fastest_peer_ms = [f"{evaluate_ms:.1f} ({memory:,.0f})", f"{evaluator_ms:.1f}"], np.inf
    for name in peer_names:
        function, shared_metrics = PEERS[name], JOBS["default"].peers[name][1]
        peer_cases, repeats = (cases[:MONAI_CASES], 1) if name == "monai" else (cases, 3)
        peer_ms, memory, peer_scores = measure_on_gpu(
            partial(score_each_case, function), peer_cases, repeats
        )
        check_agreement(
            segeval_scores, peer_scores, shared_metrics, name, JOBS["default"].tolerance
        )
        cells.append(f"{peer_ms:,.1f} ({memory:,.0f})")
        fastest_peer_ms = min(fastest_peer_ms, peer_ms)
    return [
        *cells,
        f"**{fastest_peer_ms / evaluate_ms:.1f}×**",
        f"**{fastest_peer_ms / evaluator_ms:.1f}×**",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--inputs", default=",".join(INPUTS))
    parser.add_argument("--peers", default=",".join(PEERS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # silence the peers' warnings
    names = arguments.peers.split(",")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    tools = ["`evaluate` (MiB)", "`Evaluator`", *(f"{name} (MiB)" for name in names)]
    print_heading(["Data", "Input", *tools, "Speed-up", "`Evaluator`"])
    for data in arguments.data:
        loaded = [peers.load_pair(*pair) for pair in list_pairs(data)]
        for kind in arguments.inputs.split(","):
            cells = compare_with_peers([INPUTS[kind](*case) for case in loaded], names)
            print_row([Path(data).name, kind, *cells])


if __name__ == "__main__":
    main()
