// The arrangement of panels, and of the planes in each, that gives the largest panes in the window.
const MIN_PANE_PIXELS = 100; // equals the minimum row height of .planes in style.css

/** Arrange the panels of `container` in `panelColumns`, and each panel's planes in `planeColumns` and `planeRows`. */
function applyLayout(container, { panelColumns, planeColumns, planeRows }) {
  container.style.cssText = `--panel-columns: ${panelColumns}; --plane-columns: ${planeColumns}; --plane-rows: ${planeRows}`;
}

/** Yield each layout of `panelCount` panels of `planeCount` planes whose columns fit into `width` pixels. */
function* generateLayouts(panelCount, planeCount, width) {
  const maxColumns = Math.max(1, width / MIN_PANE_PIXELS);
  for (let panelColumns = 1; panelColumns <= panelCount; panelColumns++) {
    for (let planeColumns = 1; planeColumns <= planeCount && panelColumns * planeColumns <= maxColumns; planeColumns++) {
      const planeRows = Math.ceil(planeCount / planeColumns);
      const cellCount = panelColumns * Math.ceil(panelCount / panelColumns) * planeColumns * planeRows;
      yield { panelColumns, planeColumns, planeRows, filledFraction: (panelCount * planeCount) / cellCount };
    }
  }
}

/**
 * Apply `layout` and return its score: the area of the largest square in a pane, less for empty cells.
 * A layout that has to scroll scores below every other. It is measured, since the headings wrap.
 */
function measureLayout(container, layout) {
  applyLayout(container, layout);
  if (container.scrollHeight > container.clientHeight + 1) return -container.scrollHeight;
  const { clientWidth, clientHeight } = container.querySelector("canvas");
  return Math.min(clientWidth, clientHeight) ** 2 * layout.filledFraction;
}

/**
 * Apply the best layout for the panels in `container`, each of `planeCount` planes.
 * A layout that still fits is kept until the counts or the window change, so that stepping through rows does not move the panes.
 */
function fitLayout(container, planeCount) {
  if (!container.querySelector("canvas")) return;
  const key = [container.children.length, planeCount, innerWidth, innerHeight].join();
  if (container.dataset.layoutKey === key && container.scrollHeight <= container.clientHeight + 1) return;
  container.dataset.layoutKey = key;
  const layouts = [...generateLayouts(container.children.length, planeCount, container.clientWidth)];
  const scores = layouts.map((layout) => measureLayout(container, layout));
  applyLayout(container, layouts[scores.indexOf(Math.max(...scores))]);
}
