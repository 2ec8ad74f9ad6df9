"""Tests of a paper's table, figure, methods paragraph and bibliography."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import wilcoxon

import segeval
from segeval.api.comparisons import run_comparison
from segeval.metrics.registry import get_metric, list_documented_metrics
from segeval.report import bibliography, citations
from segeval.report.distribution_charts import plot_distributions
from segeval.report.figures import use_chart_style
from segeval.report.metric_names import find_long_name
from segeval.report.paper_files import render_comparison_paper
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    ROOT,
    make_block,
    make_results,
    run_cli,
    save_nifti,
)

FAST_BOOTSTRAP = {"bootstrap_draws": 100}
SCORES = np.linspace(0.5, 0.7, 9)  # mean 0.6, standard deviation 0.068
GAINS = np.linspace(0.05, 0.15, 9)  # mean 0.1
DOCUMENT = (
    r"\documentclass[%s]{article}\usepackage{booktabs,graphicx}\begin{document}"
    r"\input{paper/methods}\ref{tab:segeval-scores}\input{paper/tables}"
    r"\bibliographystyle{plain}\bibliography{paper/references}\end{document}"
)


def compare_scores(scores, metrics=("dice",), chosen=(), protocol=None, out="paper"):
    """Compare `scores` (model name → case × structure values), which all `metrics` share."""
    models = {
        name: make_results(values, metrics=list(metrics), aggregate=FAST_BOOTSTRAP)
        for name, values in scores.items()
    }
    return run_comparison(models, protocol, chosen, out)


def read_paper_file(name, directory="paper"):
    return Path(directory, name).read_text("utf-8")


def parse_main_table(markdown):
    """Return the header and rows of the first table in `markdown`."""
    header, _, *rows = re.search(r"(?:^\|.*\n)+", markdown, re.M)[0].splitlines()
    return [line[2:-2].split(" | ") for line in (header, *rows)]


def compile_document(source):
    """Run pdflatex and bibtex on `source`, and assert that neither reports a problem."""
    if not shutil.which("bibtex") or subprocess.call(["kpsewhich", "booktabs.sty"]):
        pytest.skip("pdflatex with bibtex and booktabs is not installed")
    Path("main.tex").write_text(source, "utf-8")
    latex = ["pdflatex", "-interaction=nonstopmode", "main"]
    logs = [
        subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout
        for command in (latex, ["bibtex", "main"], latex, latex)
    ]
    assert "Warning" not in logs[1]
    # A paragraph's overfull lines depend on hyphenation, and are a few points at most.
    assert not re.search(r"undefined|too large|Overfull \\.box \((\d{3}|[2-9]\d)", logs[3]), logs[3]


def test_bold_follows_each_metric_direction_and_marks_the_other_model():
    assert wilcoxon(GAINS).pvalue * 4 < 0.05
    low, high = np.c_[SCORES, SCORES], np.c_[SCORES + GAINS, SCORES]
    compare_scores({"low": low, "high": high}, ["dice", "hd95"])
    header, first, tied, macro = parse_main_table(read_paper_file("tables.md"))
    assert header[2:] == ["Dice ↑ low", "Dice ↑ high", "HD95 (mm) ↓ low", "HD95 (mm) ↓ high"]
    assert first == [
        *("s0", "9"),
        *(r"0.600 ± 0.068\*", "**0.700 ± 0.103**"),
        *("**0.60 ± 0.068**", r"0.70 ± 0.10\*"),
    ]
    assert all(cell.startswith("**") and cell.endswith("**") for cell in tied[2:])
    assert macro[0] == "macro average"
    assert [cell.removesuffix(r"\*") for cell in macro[2:]] == [
        *("0.600", "**0.650**", "**0.60**", "0.65")
    ]
    assert (
        r"s0 & 9 & 0.600 $\pm$ 0.068\rlap{$^{*}$} & \textbf{0.700 $\pm$ 0.103}"
        in read_paper_file("tables.tex")
    )
    assert "Kendall" not in read_paper_file("tables.md") + read_paper_file("methods.md")


@pytest.mark.parametrize("seed", range(5))
def test_marks_match_scipy_on_random_scores(seed):
    generator = np.random.default_rng(seed)
    scores = {name: generator.uniform(0.3, 0.5, 12) + generator.uniform(0, 0.2) for name in "abc"}
    compare_scores(scores)
    best = max(scores, key=lambda name: scores[name].mean())
    p_values = {
        pair: wilcoxon(scores[pair[0]], scores[pair[1]]).pvalue for pair in ("ab", "ac", "bc")
    }
    rejected = set()
    for index, pair in enumerate(sorted(p_values, key=p_values.get)):
        if p_values[pair] > 0.05 / (3 - index):
            break
        rejected.add(pair)
    _, (_, _, *cells) = parse_main_table(read_paper_file("tables.md"))
    for name, cell in zip(scores, cells, strict=True):
        assert cell.startswith("**") == (
            f"{scores[name].mean():.3f}" == f"{scores[best].mean():.3f}"
        )
        assert cell.endswith(r"\*") == ("".join(sorted(name + best)) in rejected)


def test_baseline_replaces_best_model_as_reference():
    compare_scores(
        {"low": SCORES, "high": SCORES + GAINS}, protocol={"comparison": {"baseline": "low"}}
    )
    tables = read_paper_file("tables.md")
    assert parse_main_table(tables)[1][2:] == ["0.600 ± 0.068", r"**0.700 ± 0.103**\*"]
    assert "from the baseline, low" in tables


def test_macro_test_uses_uncorrected_p():
    study = compare_scores({"a": np.c_[SCORES, SCORES], "b": np.c_[SCORES, SCORES] + 0.1}, out=None)
    macro_row = replace(study.pairs[0], structure="macro", p=0.04, p_holm=None)
    pairs = [replace(row, p=0.04, p_holm=0.08) for row in study.pairs[:2]]
    tables = render_comparison_paper(replace(study, pairs=pairs, macro_pairs=[macro_row]))[
        "tables.md"
    ]
    assert [row[2].endswith(r"\*") for row in parse_main_table(tables)[1:]] == [False, False, True]
    assert "Holm-corrected except for the macro average" in tables


def test_means_equal_in_printed_digits_are_all_bold():
    compare_scores({"a": [0.8001] * 3, "b": [0.8004] * 3, "c": [0.799] * 3})
    cells = parse_main_table(read_paper_file("tables.md"))[1][2:]
    assert [cell.startswith("**") for cell in cells] == [True, True, False]


def test_signed_metric_prefers_fewest_misses_then_nearest_zero(study):
    models = {}
    for name, shifts in {"near": (-1, -1), "far": (2, 2), "missed": (0, None)}.items():
        for case, shift in zip("ab", shifts, strict=True):
            study.add(0 * CUBE if shift is None else np.roll(CUBE, shift, axis=2), CUBE, case)
        models[name] = study.run(metrics=["shift_superior"])
    segeval.compare(models, {"ranking": {"priority": "shift_superior"}}, out="paper")
    cells = parse_main_table(read_paper_file("tables.md"))[1][2:]
    assert cells == ["**-1.00 ± 0.00**", "2.00 ± 0.00", "0.00 (1 missed)"]
    assert r"\textbf{$-$1.00" in read_paper_file("tables.tex")


def test_spurious_structure_is_not_the_best(study):
    correct = study.add(CUBE, CUBE).run(metrics=["dice"])
    spurious = CUBE + make_block(np.s_[9:11, 9:11, 9:11], label=2)
    segeval.compare(
        {"a": correct, "b": study.add(spurious, CUBE).run(metrics=["dice"])}, out="paper"
    )
    assert parse_main_table(read_paper_file("tables.md"))[2] == ["2", "0–1", "–", "0.000"]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [((), ["Dice", "HD95", "NSD"]), (("iou", "assd", "hd", "nsd"), ["IoU", "ASSD", "HD", "NSD"])],
)
def test_table_and_methods_have_the_chosen_metrics(chosen, expected):
    metrics = ["dice", "iou", "hd", "hd95", "assd", "nsd"]
    compare_scores({"a": SCORES, "b": SCORES}, metrics, chosen)
    header = parse_main_table(read_paper_file("tables.md"))[0]
    assert [heading.split()[0] for heading in header[3:]] == expected
    methods = read_paper_file("methods.md")
    assert ("intersection over union (IoU; Jaccard, 1912)" in methods) == bool(chosen)
    assert ("Percentile distances" in methods) == (not chosen)
    assert ("which covered 6 metrics" in methods) == (not chosen)


@pytest.mark.parametrize(
    ("model_count", "structure_count", "options"),
    [(2, 4, ""), (3, 4, "twocolumn"), (2, 34, ""), (3, 104, ""), (30, 4, ""), (6, 104, "")],
)
def test_paper_is_short_and_compiles(model_count, structure_count, options):
    generator = np.random.default_rng(0)
    names = [f"{index}_&%$α" for index in range(model_count)]  # noqa: RUF001
    scores = {name: generator.uniform(size=(3, structure_count)) for name in names}
    compare_scores(scores, ["dice", "hd95"][: 1 if model_count > 5 else 2])
    assert len(read_paper_file("tables.tex").splitlines()) < 400
    main_table = parse_main_table(read_paper_file("tables.md"))
    text = str(main_table).replace("\\", "")
    assert len(main_table) <= 37
    assert all(name in text and f"{values.mean():.3f}" in text for name, values in scores.items())
    compile_document(DOCUMENT % options)


def test_every_work_compiles_and_has_a_unique_key():
    works = [work for work in vars(bibliography).values() if isinstance(work, citations.Work)]
    assert len({work.key for work in works}) == len(works)
    compare_scores({"a": SCORES, "b": SCORES})
    Path("paper/methods.tex").write_text(citations.render_methods_latex([["a ", w] for w in works]))
    Path("paper/references.bib").write_text(citations.render_bibtex([works]), "ascii")
    compile_document(DOCUMENT % "")
    assert Path("main.bbl").read_text().count(r"\bibitem") == len(works)


def test_every_built_in_metric_has_a_long_name():
    assert [m.name for m in list_documented_metrics() if not find_long_name(m)] == []
    ordinals = [find_long_name(get_metric(f"hd{n}")).split("-")[0] for n in (11, 91, 92, 99.5)]
    assert ordinals == ["11th", "91st", "92nd", "99.5th"]


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        (CUBE, CUBE, []),
        (0 * CUBE, CUBE, ["no overlap", "image diagonal"]),
        (0 * CUBE, 0 * CUBE, ["absent from both"]),
        (None, CUBE, ["image diagonal", "missing or unreadable"]),
    ],
    ids=["ok", "missed", "absent", "missing"],
)
@pytest.mark.usefixtures("blank_charts")
def test_methods_state_only_rules_that_apply(study, prediction, reference, expected):
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(prediction, reference, "b").run().save(study.out)
    segeval.write_report(study.out, pictures=0)
    segeval.compare({"x": study.out, "y": study.out}, out="paper")
    phrases = ["no overlap", "image diagonal", "absent from both", "missing or unreadable"]
    for directory in (study.out, "paper"):
        methods = read_paper_file("methods.tex", directory)
        assert [phrase for phrase in phrases if phrase in methods] == expected
        entries = re.findall(r"@\w+\{(.+),", read_paper_file("references.bib", directory))
        assert set(re.findall(r"\\cite\{(.+?)\}", methods)) == set(entries)


@pytest.mark.usefixtures("blank_charts")
def test_single_run_has_paper_files_until_the_next_run(study):
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(CUBE, CUBE, "b")
    assert study.run_cli("--report").code == 0
    header, row = parse_main_table(read_paper_file("tables.md", study.out))
    assert (header[2:4], row[:3]) == (
        ["Dice ↑ mean ± SD", "Dice ↑ 95% CI"],
        ["1", "2", "0.875 ± 0.177"],
    )
    shutil.copytree(study.out, "paper")
    result = run_cli("report", study.out, "--set", "comparison.metrics=[iou, mcc]")
    assert result.code == 0 and "has mcc" in result.err
    (study.out / "methods.md").write_text("edited")
    assert study.run_cli("--report").code == 2
    assert parse_main_table(read_paper_file("tables.md", study.out))[1][2] == "0.800 ± 0.283"
    assert study.run_cli().code == 0
    assert not (study.out / "tables.tex").exists()
    assert read_paper_file("methods.md", study.out) == "edited"
    compile_document(DOCUMENT % "")


def test_boxes_match_numpy_and_pages_share_axes():
    generator = np.random.default_rng(0)
    scores = {name: generator.uniform(size=(7, 40)) * np.linspace(0.2, 1, 40) for name in "ab"}
    with use_chart_style():
        first, second = (c.figure.axes[0] for c in plot_distributions(compare_scores(scores)))
    assert first.get_xlim() == second.get_xlim()
    columns = np.array([scores[name][:, index] for index in range(20, 40) for name in "ab"])
    for lines, percents in zip(second.collections, ([0, 100], [25, 75]), strict=False):
        expected = np.percentile(columns, percents, axis=1).T
        assert np.array(lines.get_segments())[..., 0] == pytest.approx(expected)
    assert second.lines[0].get_xdata() == pytest.approx(np.median(columns, axis=1))


def test_comparison_without_stored_ranges_has_a_figure():
    compare_scores({"a": SCORES, "b": SCORES + GAINS})
    document = json.loads(read_paper_file("comparison.json"))
    for row in document["models"]:
        del row["min"], row["max"]
    del document["statuses"], document["macro_structures"]
    Path("paper/comparison.json").write_text(json.dumps(document))
    assert run_cli("report", "paper", "--figures", "figures").code == 0
    figure = read_paper_file("distributions.svg", "figures")
    assert "quartiles" in figure and "Whiskers" not in figure


def test_documented_nnunet_commands_reach_a_paper():
    section = (ROOT / "docs/nnunet.md").read_text("utf-8").partition("## The paper")[2]
    script, document = re.findall(r"```\w+\n(.*?)```", section, re.S)[:2]
    assignment, *commands = script.replace("\\\n", "").splitlines()
    commands = [
        shlex.split(c.replace("$MODELS", assignment.partition("=")[2]))[1:] for c in commands
    ]
    _, first_model, second_model, references, *_ = commands[0]
    labels = CUBE + make_block(np.s_[8:11, 8:11, 8:11], label=2)
    for index in range(5):
        save_nifti(Path(references, f"hippo_{index}.nii.gz"), labels)
        for shift, model in enumerate((second_model, first_model)):
            path = Path(model.partition("=")[2], f"fold_{index}/validation/hippo_{index}.nii.gz")
            save_nifti(path, np.roll(labels, shift, axis=0))
    dataset = {"labels": {"background": 0, "anterior": 1, "posterior": 2}}
    Path(references).with_name("dataset.json").write_text(json.dumps(dataset))
    assert [run_cli(*command).code for command in commands] == [0, 0, 0]
    header, *rows = parse_main_table(read_paper_file("tables.md"))
    assert dict(zip(header, rows[0], strict=True))["Dice ↑ U-Net"] == "0.750 ± 0.000"
    assert [row[0] for row in rows] == ["anterior", "posterior", "macro average"]
    assert "pooled from 5 validation folds" in read_paper_file("methods.md")
    compile_document(document)


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("has_failure", [False, True])
def test_caption_names_model_that_wins_most_cases_with_worse_mean(names, has_failure):
    """One model gains 0.01 in 19 of 20 cases. A score of 0 in the last makes its mean the worse."""
    scores = np.linspace(0.5, 0.7, 20)
    improved = np.append(scores[:-1] + 0.01, 0 if has_failure else 0.699)
    compare_scores(dict(zip(names, (improved, scores), strict=True)))
    caption = read_paper_file("tables.md")
    assert "marks a significant difference" in caption
    assert (
        bool(re.search(rf"worse mean: {names[0]} in \S+ Dice \(19 to 1\)", caption)) == has_failure
    )
    assert ("worse mean" in caption) == has_failure
