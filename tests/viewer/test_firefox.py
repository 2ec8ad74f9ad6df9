"""One session of the viewer in Firefox."""

import shutil
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import PIL.Image
import pytest

from tests.support.helpers import wait_until
from tests.viewer.page_scripts import BOXES, IS_SELECTED_ROW_VISIBLE, assert_panes_fit


@pytest.fixture
def firefox(tmp_path):
    """A headless Firefox with a dark theme and a 1366×657 viewport, which downloads to `tmp_path`."""
    browser_path, driver_path = shutil.which("firefox"), shutil.which("geckodriver")
    if not (browser_path and driver_path):
        pytest.skip("firefox and geckodriver are not on the PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(Path(browser_path).resolve())
    options.add_argument("-headless")
    options.set_preference("layout.css.prefers-color-scheme.content-override", 0)
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(tmp_path))
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as driver:
        frame = driver.execute_script("return [outerWidth - innerWidth, outerHeight - innerHeight]")
        driver.set_window_size(1366 + frame[0], 657 + frame[1])
        yield driver


def test_layout_wheel_keys_and_export(firefox, three_models, serve_viewer, tmp_path):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

    def evaluate(expression):
        return firefox.execute_script(f"return {expression}")

    def get_view_value(key):
        """Return the last number under `key` in the URL fragment, or None if it has no `key`."""
        values = dict(parse_qsl(urlsplit(firefox.current_url).fragment)).get(key)
        return values and float(values.split(",")[-1])

    firefox.get(serve_viewer(three_models, tmp_path / "scans") + "#model=m3&case=a&structure=1")
    wait_until(lambda: get_view_value("at") is not None)
    boxes = evaluate(BOXES)
    assert_panes_fit(boxes, 150)
    assert len(boxes["canvas"]) == 9 and boxes["#legend"][0][3] <= 657
    assert evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"

    origin = ScrollOrigin.from_element(firefox.find_element("css selector", "canvas"))
    slice_index, width = get_view_value("at"), get_view_value("width")
    ActionChains(firefox).scroll_from_origin(origin, 0, 120).perform()
    wait_until(lambda: get_view_value("at") == slice_index - 1)
    ActionChains(firefox).key_down(Keys.CONTROL).scroll_from_origin(origin, 0, -120).key_up(
        Keys.CONTROL
    ).perform()
    wait_until(lambda: get_view_value("width") < width)

    firefox.find_element("id", "save").click()
    png_path = tmp_path / "a-1.png"
    wait_until(lambda: png_path.exists() and png_path.read_bytes().endswith(b"IEND\xaeB`\x82"))
    with PIL.Image.open(png_path) as image:
        assert image.convert("L").histogram()[179] > 0.2 * image.width * image.height  # the scan

    title = firefox.find_element("id", "title").text
    ActionChains(firefox).send_keys("j").perform()
    wait_until(lambda: firefox.find_element("id", "title").text != title)
    assert evaluate(IS_SELECTED_ROW_VISIBLE)
