"""The data model of a report page, and its rendering as one self-contained HTML file."""

from __future__ import annotations

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from segeval.aggregation.formatting import format_quantity, format_value
from segeval.findings import Finding
from segeval.protocol.model import Protocol
from segeval.protocol.yaml_text import format_yaml
from segeval.report import colours
from segeval.report.figures import Chart
from segeval.report.markup import PaperTable

TEMPLATES = Path(__file__).parent / "templates"
_MAX_FINDINGS_PER_CODE = 20


@dataclass
class ReportSection:
    """A section of text, charts and tables."""

    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    tables: Sequence[PaperTable] = ()
    has_collapsed_charts: bool = False  # the charts are shown only after a click


@dataclass
class Page:
    """The content of one report."""

    template: str  # a file name in TEMPLATES
    title: str
    protocol: Protocol
    units: Mapping[str, str]
    findings: Sequence[Finding]
    methods: str
    sections: list[ReportSection]
    extras: Mapping[str, Any] = field(default_factory=dict)  # further template variables

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts]

    def html(self) -> str:
        """Render the page, with charts, scripts and styles inlined. Call within `use_chart_style`."""
        return render_template(
            self.template,
            ["table.js", "preview.js", "report.js"],
            page=self,
            findings=_group_findings(self.findings),
            protocol_text=format_yaml(self.protocol.to_dict()),
            **self.extras,
        )


def render_template(template: str, scripts: Sequence[str], **values: Any) -> str:
    """Render `template` with `values`. The content security policy allows only `scripts`, by hash."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_value": format_value,
        "quantity": format_quantity,
        "svg": _encode_svg_uri,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = "\n".join((TEMPLATES / name).read_text("utf-8") for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(
        colours=colours, script=script, script_hash=digest, **values
    )


def _group_findings(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """Group `findings` by level and code, keeping each group's count and its first entries.

    Each group has the keys level, count and findings.
    """
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.level, finding.code].append(finding)
    return [
        {"level": level, "count": len(group), "findings": group[:_MAX_FINDINGS_PER_CODE]}
        for (level, _), group in groups.items()
    ]


def _encode_svg_uri(chart: Chart, stylesheet: str) -> str:
    """Return `chart` as an SVG data URI, with the CSS text `stylesheet` appended."""
    ending = f"<style>{stylesheet}</style></svg>".encode()
    content = chart.render_bytes("svg").replace(b"</svg>", ending)
    return f"data:image/svg+xml;base64,{base64.b64encode(content).decode()}"
