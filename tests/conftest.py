"""Session settings, and the fixtures that several test directories share."""

import compileall
import gc
import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.support.helpers import CUBE, ROOT, Study

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SEGEVAL_TEST_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BLANK_SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="330" height="250"/>'


def pytest_configure(config):
    """Shorten the start of the subprocesses that tests and pytest-xdist create."""
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, each subprocess would compile the package again.
        compileall.compile_dir(ROOT / "segeval", quiet=2)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads busy-wait


def pytest_collection_finish():
    gc.freeze()  # later collections skip the objects of the imported modules


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("SEGEVAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    # The test volumes are below the reference cache's default minimum size.
    monkeypatch.setattr("segeval.execution.task.MIN_CACHED_VOXELS", 0)


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.fixture
def cohort(study):
    """A study of eight cases, c0 to c7, shifted by 0 to 3 voxels along axis 0 or 1."""
    for index in range(8):
        study.add(np.roll(CUBE, index % 4, axis=index // 4), CUBE, f"c{index}", (1, 2, 3))
    return study


@pytest.fixture
def blank_charts(monkeypatch):
    """Build each chart but skip its rendering, which takes 80% of the time of a report."""
    monkeypatch.setattr("segeval.report.figures.Chart.render_bytes", lambda *_: BLANK_SVG)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
