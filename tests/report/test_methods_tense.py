"""Tests that the methods paragraph puts every metric definition in the past tense."""

import ast
import re
from pathlib import Path

import segeval
from segeval.report import methods

PACKAGE = Path(segeval.__file__).parent
SOURCES = [*sorted(PACKAGE.glob("metrics/**/*.py")), PACKAGE / "aggregation/formatting.py"]
EXEMPT_OPENINGS = (
    # These have no finite verb.
    "Defined by plug-ins:",
    "Computed over the whole cohort,",
    "Processing before evaluation:",
    "Post-processingX:",
    "Of X, only X scored.",  # the verb is in an interpolated value
    "Signed means take",  # only the terminal prints it
)


def is_definition_source(node):
    """Return True for a `describe` function, or a lambda with the parameters of one."""
    if isinstance(node, ast.Lambda):
        return [argument.arg for argument in node.args.args] == ["protocol", "unit"]
    return isinstance(node, ast.FunctionDef) and node.name.lstrip("_").startswith("describe_")


def iter_string_templates(node):
    """Yield the string literals under `node` except docstrings, with X for interpolated values."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iter_string_templates(child)


def list_definition_sentences():
    """Return the sentences in the source code, including those that only rare settings yield."""
    return [
        text
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if is_definition_source(node)
        for text in iter_string_templates(node)
        if re.fullmatch(r"\w.* .*\.", text)
    ]


def test_every_definition_has_a_known_verb():
    sentences = list_definition_sentences()
    assert len(sentences) > 40
    unconverted = [
        text
        for text in sentences
        if methods._convert_to_past_tense(text) == text and not text.startswith(EXEMPT_OPENINGS)
    ]
    assert not unconverted, "Add the verbs of these sentences to methods._PAST_TENSE."
