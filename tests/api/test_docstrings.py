import doctest
import inspect
import runpy
import shutil

import pytest

import segeval
from tests.support.helpers import ROOT, SAMPLES

GENERATOR = runpy.run_path(ROOT / "docs/generate.py")
PUBLIC_OBJECTS = GENERATOR["collect_public_objects"]()
SIGNATURES = {
    name: signature
    for name, api_object in PUBLIC_OBJECTS.items()
    if (signature := GENERATOR["get_public_signature"](api_object))
}
SECTIONS = {name: GENERATOR["parse_docstring"](value) for name, value in PUBLIC_OBJECTS.items()}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_parameter_is_documented_in_order(name):
    documented = GENERATOR["parse_entries"](SECTIONS[name].get("Args", ""))
    assert list(documented) == list(SIGNATURES[name].parameters)


@pytest.mark.parametrize("name", SIGNATURES)
def test_return_value_is_documented(name):
    annotation = inspect.signature(PUBLIC_OBJECTS[name]).return_annotation
    assert ("Returns" in SECTIONS[name]) == (annotation not in (None, "None"))


@pytest.mark.parametrize("name", [name for name in SECTIONS if "Example" in SECTIONS[name]])
def test_example_runs(name, tmp_path):
    shutil.copytree(SAMPLES, tmp_path / "sample_data")
    scope = {name: getattr(segeval, name)}
    example = doctest.DocTestParser().get_doctest(SECTIONS[name]["Example"], scope, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
