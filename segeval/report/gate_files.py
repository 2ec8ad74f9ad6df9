"""The JUnit XML and Markdown files that hold gate results, for CI systems."""

from __future__ import annotations

import re
import zlib
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from segeval.aggregation.formatting import escape_control_characters
from segeval.aggregation.summary import Verdict
from segeval.errors import UsageError, format_count
from segeval.files import translate_write_errors

_JUNIT_OUTPUT_PATTERN = re.compile(
    r'|<\?xml.*\n<testsuites.*\n *<testsuite .* name="segeval">(?s:.*)'
)
# Earlier versions wrote a list without a checksum.
_MARKDOWN_LIST_PATTERN = re.compile(r"(### Gates .*\n\n(- (passed|\*\*FAILED\*\*): .*\n)*)?")
_CHECKSUM_PREFIX = "\n<!-- Written by segeval: "


def clear_gate_files(junit: Path | None, markdown: Path | None) -> None:
    """Truncate each of the two files if it contains only earlier gate results.

    Raises UsageError if `junit` has other content. Other content of `markdown` is kept.
    """
    for path, is_output in ((junit, _JUNIT_OUTPUT_PATTERN.fullmatch), (markdown, _is_own_markdown)):
        if path and path.is_file():
            with translate_write_errors(path):
                if is_output(path.read_text("utf-8", "replace")):
                    path.write_bytes(b"")
                elif is_output is not _is_own_markdown:
                    raise UsageError(
                        f"{path} was not written by segeval, and will not be replaced. Move it, or "
                        "choose another path."
                    )


def append_checksum(markdown: str) -> str:
    """Return `markdown` followed by a comment by which `clear_gate_files` recognises it."""
    return f"{markdown}{_CHECKSUM_PREFIX}{zlib.crc32(markdown.encode()):08x} -->\n"


def _is_own_markdown(text: str) -> bool:
    """Return True if segeval wrote all of `text`, and nobody edited it."""
    body = text.rpartition(_CHECKSUM_PREFIX)[0]
    return text == append_checksum(body) or bool(_MARKDOWN_LIST_PATTERN.fullmatch(text))


def append_gate_file(path: Path, text: str) -> None:
    """Append `text` to `path`, after an empty line if the file has other content.

    It is not replaced atomically, since it may be a pipe or shared with other CI steps.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        separator = "\n" if path.is_file() and path.stat().st_size else ""
        with path.open("a", encoding="utf-8") as stream:
            stream.write(separator + text)


def format_gate_headline(verdict: Verdict) -> str:
    """Return a one-line summary such as "Gates FAILED: 2 of 11 checks"."""
    failure_count = sum(not check.passed for check in verdict.checks)
    checks = format_count(len(verdict.checks), "check")
    return (
        f"Gates FAILED: {failure_count} of {checks}."
        if failure_count
        else f"Gates passed: {checks}."
    )


def render_junit(verdict: Verdict) -> str:
    """Return `verdict` as a JUnit XML document with one test case per check."""
    failure_count = sum(not check.passed for check in verdict.checks)
    totals = {"tests": str(len(verdict.checks)), "failures": str(failure_count), "errors": "0"}
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, name="segeval")
    for check in verdict.checks:
        case = SubElement(
            suite, "testcase", classname=escape_control_characters(check.structure), name=check.name
        )
        if not check.passed:
            SubElement(
                case, "failure", message=escape_control_characters(check.message)
            ).text = escape_control_characters(check.message)
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, "unicode") + "\n"
