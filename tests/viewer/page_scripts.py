"""JavaScript expressions that the Chromium and Firefox tests evaluate in the viewer's page."""

# The [left, top, right, bottom] of each pane, of their container, and of the legend.
BOXES = """Object.fromEntries(['canvas', '#panels', '#legend'].map((selector) => [
  selector,
  [...document.querySelectorAll(selector)]
    .map((element) => element.getBoundingClientRect())
    .map(({left, top, right, bottom}) => [left, top, right, bottom]),
]))"""
# True if the selected row lies between the sticky header and the bottom of the list.
IS_SELECTED_ROW_VISIBLE = """(() => {
  const [row, header, list] = ['.chosen', 'th', '.scroll'].map(
    (selector) => document.querySelector(`#rows ${selector}`).getBoundingClientRect());
  return row.top >= header.bottom - 1 && row.bottom <= list.bottom + 1;
})()"""


def assert_panes_fit(boxes, min_side):
    """Assert that the panes in `boxes` fill their container, and are at least `min_side` wide and high."""
    (container,) = boxes["#panels"]
    areas = []
    for left, top, right, bottom in boxes["canvas"]:
        assert min(right - left, bottom - top) >= min_side
        assert right <= container[2] + 1 and bottom <= container[3] + 1
        areas.append((right - left) * (bottom - top))
    assert sum(areas) >= 0.7 * (container[2] - container[0]) * (container[3] - container[1])
