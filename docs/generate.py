"""Rewrite the docs' generated tables, output and schemas: python docs/generate.py"""

import inspect
import json
import re
from itertools import chain
from pathlib import Path
from textwrap import dedent, fill
from typing import Literal, get_args, get_origin

from typer.main import get_command

import segeval
from segeval.cli.main import COMMANDS_BY_PURPOSE, app, group_parameters
from segeval.findings import Code
from segeval.metrics.registry import list_documented_metrics
from segeval.protocol.loading import find_section_type
from segeval.protocol.model import Protocol
from segeval.protocol.parts import get_field_part
from segeval.protocol.preset_files import list_preset_names, read_preset
from segeval.section import Part, Section

DOCS = Path(__file__).parent
METRIC_COLUMNS = ["Metric", "Formula", "Unit", "Range", "Better", "Source"]
SOURCES = {
    "Metrics Reloaded": r"dice|iou|precision|recall|specificity|accuracy|npv|balanced_accuracy|mcc|kappa"
    r"|f2|hd|hd95|assd|masd|nsd|nsd_1mm|boundary_iou|cldice",
    "MedPy": r"hd95_pooled|asd_\w+|signed_rve",
    "MONAI": r"hd95_pred_to_ref|classwise_ece|component_dice",
    "exacta": r"top_label_ece|multiclass_\w+",
    "HECKTOR": r"aggregated_dice",
    "PI-CAI": r"lesion_ap|patient_auroc",
    "BraTS": r"lesion_(dice|hd95|nsd|nsd_1mm)",
    "ISLES": r"lesion_(f1|count_difference)|abs_volume_difference_ml",
    "autoPET": r"lesion_f[pn]_volume_ml",
    "Cellpose": r"lesion_jaccard",
    "panoptica": r"[srp]q",
}
PUBLIC_MEMBERS = {
    "Evaluator": "update compute merge reset",
    "Pair": "counts distances distances_by_slice lesions arrays affine inside_image tolerance_mm "
    "spacing voxel_ml",
    "Results": "rows summary protocol findings complete is_success flat to_pandas save",
}
ENTRY_HEADERS = {
    "Args": ["Parameter", "Meaning"],
    "Attributes": ["Attribute", "Meaning"],
    "Raises": ["Raises", "When"],
}


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def format_range(metric):
    return " to ".join(f"{bound:g}".replace("inf", "∞").replace("-", "−") for bound in metric.range)


def format_empty_policies(metric):
    """Return the Missed, Spurious and Absent cells of `metric`."""
    worst = "penalty" if metric.unit == "mm" else f"{metric.worst_bound:g}"
    cell_text = {"worst": worst, "computed": "formula", "empty": "empty", "by protocol": "left out"}
    missed = cell_text[metric.missed] + (" †" if metric.rewards_a_miss else "")
    return [missed, cell_text[metric.spurious], cell_text[metric.absent]]


def format_metric_cells(metric):
    source = next((key for key, names in SOURCES.items() if re.fullmatch(names, metric.name)), "")
    return [
        f"`{metric.name}`",
        metric.formula,
        metric.unit,
        format_range(metric),
        metric.better,
        source,
    ]


def render_metrics():
    rows = [
        format_metric_cells(m) + format_empty_policies(m)
        for m in list_documented_metrics()
        if not m.is_cohort
    ]
    return format_table([*METRIC_COLUMNS, "Missed", "Spurious", "Absent"], rows)


def render_cohort_metrics():
    return format_table(
        METRIC_COLUMNS, [format_metric_cells(m) for m in list_documented_metrics() if m.is_cohort]
    )


def render_findings():
    entries = re.findall(r"(\w+) = auto\(\)  # (.*)", inspect.getsource(Code))
    assert len(entries) == len(Code), "each code needs a comment"
    return format_table(
        ["Code", "Meaning"], [[f"`{name.lower()}`", meaning] for name, meaning in entries]
    )


def render_presets():
    rows = [[f"`{name}`", *read_preset(name).about] for name in list_preset_names()]
    return format_table(["Preset", "Reproduces", "Checked against"], rows)


def list_choices(annotation):
    """Return the `Literal` values nested in `annotation`, formatted as Markdown code."""
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for part in get_args(annotation) for choice in list_choices(part)]


def iter_key_rows(section, prefix="", inherited_part=Part.TEST):
    """Yield a table row for each described protocol key of `section` and its subsections."""
    for name, field in section.model_fields.items():
        part = get_field_part(field, inherited_part)
        if field.description:
            has_no_default = (
                field.is_required()
                or field.default in (None, (), {})
                or isinstance(field.default, Section)
            )
            default = "" if has_no_default else f"`{json.dumps(field.default)}`".replace('"', "")
            options = ", ".join(list_choices(field.annotation))
            yield [f"`{prefix}{name}`", part, default, options, field.description]
        if (subsection := find_section_type(field.annotation)) and not (
            prefix and name in ("postprocess", "lesions")
        ):
            separator = {"structures": ".NAME.", "gates": "[].", "ties": "[]."}.get(name, ".")
            yield from iter_key_rows(subsection, prefix + name + separator, part)


def render_protocol_keys():
    return format_table(["Key", "Part", "Default", "Choices", "Meaning"], iter_key_rows(Protocol))


def render_commands():
    parts, run_rows = [], []
    commands = get_command(app).commands
    for name in chain.from_iterable(COMMANDS_BY_PURPOSE.values()):
        command = commands[name]
        rows = [
            [f"`{usage}`", text]
            for group in group_parameters(command).values()
            for usage, text in group
        ]
        # An option that `run` has is documented only under `run`.
        documented_rows, run_rows = run_rows, run_rows or rows
        shared_options = [
            row[0].split()[0].rstrip("`") + "`" for row in rows if row in documented_rows
        ]
        if new_rows := [row for row in rows if row not in documented_rows]:
            parts += [
                f"## segeval {name}",
                command.help,
                format_table(["Argument", "Meaning"], new_rows),
            ]
            parts += [f"As in `run`: {', '.join(shared_options)}."] if shared_options else []
    return "\n\n".join(parts)


def collect_public_objects():
    """Return the documented functions, classes, methods and properties by dotted name."""
    objects = {}
    for name in sorted(set(segeval.__all__) - {"__version__"}, key=str.lower):
        objects[name] = getattr(segeval, name)
        for member in PUBLIC_MEMBERS.get(name, "").split():
            objects[f"{name}.{member}"] = getattr(objects[name], member)
    return objects


def get_public_signature(api_object):
    """Return the signature without `self` and annotations, or None if users do not call the object."""
    if not (inspect.isfunction(api_object) or api_object is segeval.Evaluator):
        return None
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(api_object).parameters.values()
            if parameter.name != "self"
        ]
    )


def parse_docstring(api_object):
    """Return the dedented sections of a Google-style docstring by title; the description's is ""."""
    description, *parts = re.split(r"^(\w+):\n", inspect.getdoc(api_object), flags=re.MULTILINE)
    titles, bodies = ["", *parts[0::2]], [description, *parts[1::2]]
    return {title: dedent(body).strip() for title, body in zip(titles, bodies, strict=True)}


def parse_entries(section):
    """Return the `name: text` entries of a docstring section, with continuation lines joined."""
    return dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", section).splitlines())


def format_section(title, body):
    """Return one docstring section as Markdown."""
    if title in ENTRY_HEADERS:
        rows = [[f"`{name}`", text] for name, text in parse_entries(body).items()]
        return format_table(ENTRY_HEADERS[title], rows)
    if title == "Example":
        return f"```pycon\n{body}\n```"
    return f"**{title}:** {body}" if title else body


def render_python_api():
    parts = []
    for name, api_object in collect_public_objects().items():
        parts.append(f"{'###' if '.' in name else '##'} {name}")
        if signature := get_public_signature(api_object):
            # The repr of a function that is a default value contains its address.
            call = name + re.sub(r"<function (\w+) at \w+>", r"\1", str(signature))
            parts.append(f"```text\n{fill(call, 88, subsequent_indent='    ')}\n```")
        parts += [format_section(*section) for section in parse_docstring(api_object).items()]
    return "\n\n".join(parts)


def refresh_tables(text):
    """Return the Markdown `text` with each `<!-- generated: NAME -->` section regenerated."""
    renderers = {
        "metrics": render_metrics,
        "cohort_metrics": render_cohort_metrics,
        "commands": render_commands,
        "python": render_python_api,
        "keys": render_protocol_keys,
        "presets": render_presets,
        "findings": render_findings,
    }
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{renderers[match[2]]()}\n{match[3]}",
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    from examples import insert_command_output
    from json_schemas import write_schemas

    write_schemas()
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        page.write_text(insert_command_output(refresh_tables(page.read_text("utf-8"))), "utf-8")
