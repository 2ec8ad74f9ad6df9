"""Adapters that call each challenge's official evaluator from a directory of repository clones.

Each takes that directory and a mapping case → (prediction, reference). It returns case →
structure → metric under segeval's names, with cohort statistics under the key "cohort".
"""

import ast
import contextlib
import json
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import SimpleITK as sitk

# The evaluators were written for NumPy 1.
np.float, np.Inf, np.NaN = float, np.inf, np.nan


@cache
def load_definitions(path):
    """Load a script's imports, constants and functions, without running its main part."""
    text = path.read_text()
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
    namespace = {}
    for node in ast.parse(text).body:
        is_constant = isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
        if is_constant or isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef):
            with contextlib.suppress(ImportError):  # only their main parts need those that fail
                exec(compile(ast.Module([node], []), path, "exec"), namespace)
    return SimpleNamespace(**namespace)


@contextlib.contextmanager
def use_vendored_imports(directory):
    """Put `directory` on `sys.path`, so that its surface_distance replaces the installed one."""

    def pop_modules():
        return {
            n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("surface_distance")
        }

    installed = pop_modules()
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        pop_modules()
        sys.modules.update(installed)


def read_voxels(path):
    return np.asarray(nib.load(path).dataobj)


def map_over_cases(score):
    """Wrap `score(code_directory, prediction, reference)` as a function of `(code_directory, cases)`."""
    return lambda code_directory, cases: {
        name: score(code_directory, *map(str, paths)) for name, paths in cases.items()
    }


BRATS_COLUMNS = {
    "Num_TP": "lesion_tp",
    "Num_FP": "lesion_fp",
    "Num_FN": "lesion_fn",
    "Legacy_Dice": "dice",
    "Legacy_HD95": "hd95",
    "Legacy NSD @ 0.5": "nsd_0.5mm",
    "Legacy NSD @ 1.0": "nsd_1mm",
    "LesionWise_Score_Dice": "lesion_dice",
    "LesionWise_Score_HD95": "lesion_hd95",
    "LesionWise_Score_NSD @ 0.5": "lesion_nsd_0.5mm",
    "LesionWise_Score_NSD @ 1.0": "lesion_nsd_1mm",
}


def replace_numbers(table, old, new, inplace=False):
    """Substitute for `DataFrame.replace`, which fails on a column of arrays in current pandas."""
    result = table if inplace else table.copy()
    for name in result.select_dtypes("float"):
        result[name] = result[name].replace(old, new)
    return result


def evaluate_brats(year, track, code_directory, prediction, reference):
    """Return region → metric → value for one case, from the BraTS script of `year` and `track`."""
    import pandas as pd

    pd.DataFrame.append = lambda self, other: pd.concat([self, other])  # removed in pandas 2
    pd.DataFrame.replace = replace_numbers
    directory = code_directory / f"BraTS-{year}-Metrics"
    with use_vendored_imports(directory):
        script = load_definitions(
            directory / ("metrics.py" if year == 2023 else f"metrics_{track}.py")
        )
    # The 2024 script passes lesion labels instead of a mask for whole-region HD95, so binarise them.
    library = script.surface_distance
    compute_distances = library.metrics.compute_surface_distances
    library.compute_surface_distances = lambda a, b, spacing: compute_distances(
        a > 0, b > 0, spacing
    )
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        table = script.get_LesionWiseResults(prediction, reference, f"BraTS-{track}")
    rows = (table if year == 2023 else table[0]).set_index("Labels").to_dict("index")
    return {
        name: {metric: row[column] for column, metric in BRATS_COLUMNS.items() if column in row}
        for name, row in rows.items()
    }


def read_voxel_volume_ml(path):
    return np.prod(nib.load(path).header.get_zooms(), dtype=float) / 1000


@map_over_cases
def evaluate_isles22(code_directory, prediction, reference):
    script = load_definitions(code_directory / "isles22/utils/eval_utils.py")
    masks = read_voxels(reference), read_voxels(prediction)
    values = {
        "dice": script.compute_dice(*masks),
        "abs_volume_difference_ml": script.compute_absolute_volume_difference(
            *masks, read_voxel_volume_ml(reference)
        ),
        "lesion_count_difference": script.compute_absolute_lesion_difference(*masks),
        "lesion_f1": script.compute_lesion_f1_score(*masks),
    }
    return {"lesion": values}


@map_over_cases
def evaluate_isles24(code_directory, prediction, reference):
    script = load_definitions(code_directory / "isles24/utils/eval_utils.py")

    class Evaluator(script.Panoptica_Evaluator):
        """Adapts the results of panoptica 2 to the structure that the ISLES script expects."""

        def evaluate(self, *masks, **options):
            result = super().evaluate(*masks, **options)["ungrouped"]
            counts = {
                "num_ref_instances": result.n_ref_instances,
                "num_pred_instances": result.n_pred_instances,
            }
            scores = {"rq": result.rq, "global_bin_dsc": result.global_bin_dsc}
            return {"ungrouped": (SimpleNamespace(**counts, **scores), None)}

    score = script.compute_dice_f1_instance_difference
    masks = (read_voxels(reference), read_voxels(prediction))
    score.__globals__["Panoptica_Evaluator"] = Evaluator
    values = dict(zip(("lesion_f1", "lesion_count_difference", "dice"), score(*masks), strict=True))
    volume = script.compute_absolute_volume_difference(*masks, read_voxel_volume_ml(reference))
    return {"lesion": values | {"abs_volume_difference_ml": volume}}


@map_over_cases
def evaluate_autopet(code_directory, prediction, reference):
    script = load_definitions(
        code_directory / "autoPETIII/evaluation-metrics/evaluation_metrics.py"
    )
    names = ("dice", "lesion_fp_volume_ml", "lesion_fn_volume_ml")
    return {"lesion": dict(zip(names, script.compute_metrics(reference, prediction), strict=True))}


def evaluate_hecktor(code_directory, cases):
    script = load_definitions(code_directory / "hecktor/notebooks/evaluate_segmentation2022.ipynb")
    case_metrics = []
    for paths in cases.values():
        prediction, reference = (sitk.ReadImage(path, sitk.sitkUInt8) for path in paths)
        checked = script.check_prediction(reference, prediction)
        case_metrics.append(script.get_intermediate_metrics(reference, checked))
    scores = script.compute_agg_dice(case_metrics)["AggregatedDsc"]
    return {"cohort": {name: {"aggregated_dice": scores[name]} for name in ("GTVp", "GTVn")}}


@map_over_cases
def evaluate_totalsegmentator(code_directory, prediction, reference):
    script = load_definitions(code_directory / "TotalSegmentator/resources/evaluate.py")
    prediction, reference = Path(prediction), Path(reference)
    labels = {
        n: str(n)
        for n in {*np.unique(read_voxels(prediction)), *np.unique(read_voxels(reference))}
        if n
    }
    row = script.calc_metrics(
        reference.name.split(".")[0], reference.parent, prediction.parent, labels
    )
    return {
        n: {"dice": row[f"dice-{n}"], "nsd": row[f"surface_dice_3-{n}"]} for n in labels.values()
    }


def key_by_structure(protocol_options, values):
    """Re-key `values` from reference labels to the structure names of the given protocol."""
    import segeval

    structures = segeval.load_protocol(**protocol_options).structures
    return {name: values[structure.reference[0]] for name, structure in structures.items()}


@map_over_cases
def evaluate_toothfairy2(code_directory, prediction, reference):
    script = load_definitions(code_directory / "ToothFairy/ToothFairy2/evaluation/evaluation.py")
    dice, hd95 = script.compute_multiclass_dice_and_hd95(
        read_voxels(prediction).T, read_voxels(reference).T
    )
    values = {n: {"dice": dice[name], "hd95": hd95[name]} for name, n in script.LABELS.items()}
    return key_by_structure({"preset": "toothfairy2"}, values)


@map_over_cases
def evaluate_kits23(code_directory, prediction, reference):
    sys.path.append(str(code_directory / "kits23"))
    script = load_definitions(code_directory / "kits23/kits23/evaluation/metrics.py")
    rows = zip(
        script.HEC_NAME_LIST, script.compute_metrics_for_case(prediction, reference), strict=True
    )
    return {name: {"dice": dice, "nsd": nsd} for name, (dice, nsd) in rows}


def compute_kits23_ranks(code_directory, means):
    """Return team → [rank, mean rank] from each team's six `means`: Dice by region, then surface Dice."""
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        lines = [",".join(map(str, [team, *team_means])) for team, team_means in means.items()]
        Path("summary.csv").write_text("\n".join(["header", *lines]))
        load_definitions(code_directory / "kits23/kits23/evaluation/ranking.py").rank_participants(
            "summary.csv", "out"
        )
        rows = [line.split(",") for line in Path("out").read_text().splitlines()[1:]]
    return {team: [int(rank), float(mean)] for team, rank, mean, *_ in rows}


def evaluate_flare22(code_directory, cases):
    """Execute the entire FLARE22 script with substituted paths, since it has no per-case function."""
    directory = code_directory / "FLARE/FLARE22/Evaluation"
    (prediction, reference) = next(iter(cases.values()))
    text = (directory / "FLARE22_DSC_NSD_Eval.py").read_text()
    with tempfile.TemporaryDirectory() as temp_directory, use_vendored_imports(directory):
        placeholder_paths = {
            "segmentation": prediction.parent,
            "ground truth": reference.parent,
            "Results": temp_directory,
        }
        for placeholder, path in placeholder_paths.items():
            text = text.replace(f"path to {placeholder}", str(path))
        exec(text, script := {})
    rows, organs = script["dataframe"].set_index("Name"), list(script["label_tolerance"])
    config = Path(__file__).parents[1] / "configs/flare22.yaml"
    return {
        name.split(".")[0]: key_by_structure(
            {"source": config, "only": ["structures"]},
            {
                # For a tubular organ on one slice, the script gives NaN and the plug-in 0.
                label: {
                    "flare_dice": np.nan_to_num(row[f"{organ}_DSC"]),
                    "flare_nsd": np.nan_to_num(row[f"{organ}_NSD"]),
                }
                for label, organ in enumerate(organs, 1)
            },
        )
        for name, row in rows.iterrows()
    }


@map_over_cases
def evaluate_wmh17(code_directory, prediction, reference):
    script = load_definitions(code_directory / "wmhchallenge/evaluation.py")
    images = script.getImages(reference, prediction)
    recall, f1 = script.getLesionDetection(*images)
    values = {"dice": script.getDSC(*images), "wmh_hd95": script.getHausdorff(*images)}
    return {
        "wmh": values | {"rve": script.getAVD(*images) / 100, "lesion_recall": recall, "wmh_f1": f1}
    }


def evaluate_synapse(code_directory, cases):
    score = load_definitions(code_directory / "TransUNet/utils.py").calculate_metric_percase
    pairs = [tuple(map(read_voxels, paths)) for paths in cases.values()]
    values = np.mean([[score(p == n, r == n) for n in range(1, 9)] for p, r in pairs], axis=(0, 1))
    return {"cohort": {"macro": dict(zip(("dice", "hd95"), values, strict=True))}}


def evaluate_picai(code_directory, cases, is_softmax=False):
    from picai_eval import evaluate
    from report_guided_annotation import extract_lesion_candidates

    predictions, references = zip(*cases.values(), strict=True)
    result = evaluate(
        predictions,
        references,
        subject_list=list(cases),
        y_det_postprocess_func=(lambda softmax: extract_lesion_candidates(softmax)[0])
        if is_softmax
        else None,
        num_parallel_calls=1,
    )
    values = {}
    for name, lesions in result.lesion_results.items():
        outcomes = [
            "lesion_tp" if is_lesion and confidence else "lesion_fn" if is_lesion else "lesion_fp"
            for is_lesion, confidence, _ in lesions
        ]
        values[name] = {
            "lesion": {k: outcomes.count(k) for k in ("lesion_tp", "lesion_fp", "lesion_fn")}
        }
    froc_points = {
        f"lesion_recall_at_{rate}fp": result.lesion_TPR_at_FPR(rate) for rate in (0.1, 0.5)
    }
    return values | {
        "cohort": {"lesion": {"lesion_ap": result.AP, "patient_auroc": result.auroc, **froc_points}}
    }


@map_over_cases
def evaluate_nnunet(code_directory, prediction, reference):
    import nnunetv2
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

    script = load_definitions(Path(nnunetv2.__file__).parent / "evaluation/evaluate_predictions.py")
    rows = script.compute_metrics(reference, prediction, SimpleITKIO(), [1, 2])["metrics"]
    return {
        str(n): {k.lower(): row[k] for k in ("Dice", "IoU", "TP", "FP", "FN")}
        for n, row in rows.items()
    }


@map_over_cases
def evaluate_panoptica(code_directory, prediction, reference):
    import panoptica as tool

    evaluator = tool.Panoptica_Evaluator(
        expected_input=tool.InputType.SEMANTIC,
        instance_approximator=tool.ConnectedComponentsInstanceApproximator(),
        instance_matcher=tool.NaiveThresholdMatching(),
        instance_metrics=[tool.Metric.DSC, tool.Metric.IOU],
    )
    result = evaluator.evaluate(read_voxels(prediction), read_voxels(reference), verbose=False)[
        "ungrouped"
    ]
    values = {"lesion_tp": result.tp, "lesion_fp": result.fp, "lesion_fn": result.fn}
    if result.tp:
        values |= {"pq": result.pq, "sq": result.sq, "rq": result.rq, "matched_dice": result.sq_dsc}
    return {"1": values}


EVALUATORS = {
    **{
        f"brats2023-{t.lower()}": map_over_cases(partial(evaluate_brats, 2023, t))
        for t in ("GLI", "MEN", "MET")
    },
    **{
        f"brats2024-{t.lower()}": map_over_cases(partial(evaluate_brats, 2024, t))
        for t in ("GLI", "MET", "PED", "SSA")
    },
    "picai-softmax": partial(evaluate_picai, is_softmax=True),
    "picai": evaluate_picai,
    "isles22": evaluate_isles22,
    "isles24": evaluate_isles24,
    "autopet": evaluate_autopet,
    "hecktor": evaluate_hecktor,
    "totalsegmentator": evaluate_totalsegmentator,
    "toothfairy2": evaluate_toothfairy2,
    "kits23": evaluate_kits23,
    "flare22": evaluate_flare22,
    "wmh17": evaluate_wmh17,
    "synapse": evaluate_synapse,
    "nnunet": evaluate_nnunet,
    "panoptica": evaluate_panoptica,
}
