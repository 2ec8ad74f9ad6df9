"""Helpers that parse and run the `Try:` commands that the CLI suggests."""

import os
import shlex
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import segeval
from tests.support.helpers import run_cli, save_nifti


def parse_tries(result):
    """Return the arguments of each `Try:` line, asserting that there are at most 3 and they end stderr."""
    lines = result.err.splitlines()
    try_lines = [line for line in lines if line.startswith("Try: ")]
    assert len(try_lines) <= 3 and lines[len(lines) - len(try_lines) :] == try_lines
    token_lists = [shlex.split(line, posix=os.name != "nt") for line in try_lines]
    return [[token.strip('"' * (os.name == "nt")) for token in line[2:]] for line in token_lists]


def run_with_fixes(*sides, steps=0, choice=0):
    """Run the CLI, then its `Try:` command at index `choice` `steps` times, and load the results.

    The last run must exit with code 0 and print no `Try:` line.
    """
    result = run_cli("run", *(sides or ("preds", "refs")))
    for _ in range(steps):
        assert parse_tries(result), result.err
        result = run_cli(*parse_tries(result)[choice])
    assert (result.code, parse_tries(result)) == (0, []), result.err
    return segeval.load_results("segeval-results")


def approx_dice(results):
    """Return the non-null Dice values of `results`, wrapped in `pytest.approx`."""
    return pytest.approx([row["dice"] for row in results.rows if row["dice"] is not None])


def save_array(path, array, palette=None, **options):
    """Save `array` in the format of `path`'s extension. In a raster image, axis 0 indexes the rows."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        return save_nifti(path, array, **options)
    if path.suffix == ".npy":
        return np.save(path, array)
    image = PIL.Image.fromarray(np.ascontiguousarray(array))
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    return image.save(path, **options)
