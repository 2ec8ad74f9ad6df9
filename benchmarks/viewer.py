"""Time the viewer in Chromium: python benchmarks/viewer.py

The cases are generated CTs of 512×512×400 voxels with 20 organs.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
from decisions import write_results
from generated import write_organs
from playwright.sync_api import sync_playwright

import segeval

SHAPE, CASES = (512, 512, 400), 40
KEY_PRESS_SCRIPT = """async (key) => {
  const [start, before] = [performance.now(), rowInfo];
  dispatchKey(key);
  do await new Promise((go) => setTimeout(go, 1));
  while ((key === "j" && rowInfo === before) || panes.some((pane) => pane.isBusy));
  return performance.now() - start;
}"""


@contextmanager
def open_viewer(browser, *arguments):
    """Start `segeval view` with `arguments`, and yield its loaded page in `browser`."""
    command = [sys.executable, "-m", "segeval", "view", *map(str, arguments), "--no-browser"]
    start, page = time.perf_counter(), browser.new_page()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.goto(server.stdout.readline())
            page.locator("#title", has_not_text="Loading").wait_for(timeout=120_000)
            page.evaluate(
                "() => { window.dispatchKey = (key) =>"
                " document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true})) }"
            )
            print(f"  first row after {time.perf_counter() - start:.1f} s")
            yield page
            print(f"  server: {psutil.Process(server.pid).memory_info().rss >> 20} MiB")
        finally:
            server.terminate()


def print_latency(label, times_ms):
    print(f"  {label}: median {np.median(times_ms):.0f} ms, at most {max(times_ms):.0f} ms")


def main(directory, browser):
    write_organs(directory / "ct", SHAPE, cases=2)
    (directory / "scans").mkdir()
    sides = [directory / "ct" / side for side in ("prediction", "reference")]
    first_paths = [min(side.iterdir()) for side in sides]
    noise = np.random.default_rng(0).integers(-100, 200, SHAPE, np.int16)
    nib.save(nib.Nifti1Image(noise, nib.load(first_paths[1]).affine), directory / "scan.nii.gz")
    for number in range(CASES):
        for source in first_paths:
            shutil.copy(source, source.with_name(f"copy{number}.nii.gz"))
        (directory / "scans" / f"copy{number}.nii.gz").hardlink_to(directory / "scan.nii.gz")
    segeval.run(*sides, out=directory / "out", cache=False)
    for options in ([], ["--images", directory / "scans"]):
        print("With scans" if options else "Without scans")
        with open_viewer(browser, directory / "out", "--case", "copy0", *options) as page:
            page.select_option("#rows [name=structure]", index=1)
            case_times_ms, slice_times_ms = [], []
            page.evaluate("document.activeElement.blur(); selectRow(tables.rows.visibleRows[0])")
            for _ in range(CASES // 4 if options else CASES):
                case_times_ms.append(page.evaluate(KEY_PRESS_SCRIPT, "j"))
                if options:
                    page.locator("#note:not(:empty), #where:has-text('level')").wait_for()
                page.wait_for_function("() => panes.every((pane) => !pane.isBusy)")
                slice_times_ms += [page.evaluate(KEY_PRESS_SCRIPT, "ArrowUp") for _ in range(5)]
            print_latency("a new case", case_times_ms)
            print_latency("a further slice", slice_times_ms)
    print("10,000 cases of 100 structures")
    write_results(directory / "large", 10_000, 100, 0)
    with open_viewer(browser, directory / "large") as page:
        for label, code in (
            ("sorting", "tables.rows.sortBy('dice', 1)"),
            ("searching", "tables.rows.controls.search.value = '77'; tables.rows.applyFilters()"),
        ):
            timing_script = (
                f"() => {{ const t = performance.now(); {code}; return performance.now() - t }}"
            )
            print_latency(label, [page.evaluate(timing_script) for _ in range(3)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory, sync_playwright() as playwright:
        main(
            Path(temp_directory),
            playwright.chromium.launch(executable_path=shutil.which("chromium")),
        )
