// The text around the panes, computed from `rowInfo` and `view` (see page.js).

/** Return the heading of the row in `view`. */
const formatTitle = (view) => `${/^\d+$/.test(view.structure) ? "Label " : ""}${view.structure} in ${view.case}`;

/** Describe the selected lesion or component. Without a prediction, as in an audit, components are not errors. */
function formatCaption(rowInfo, view) {
  if (!rowInfo.planes) return "";
  const hasPrediction = rowInfo.panels.some((panel) => panel.scores);
  const count = rowInfo.pieces.toLocaleString("en");
  if (rowInfo.caption) {
    const text = rowInfo.lesionBounds ? rowInfo.caption : `piece ${rowInfo.piece + 1} of ${count}${hasPrediction ? `: ${rowInfo.caption}` : ""}`;
    return rowInfo.subject ? `${rowInfo.subject}, ${text}` : text[0].toUpperCase() + text.slice(1);
  }
  if (rowInfo.pieces) return `${count} ${rowInfo.pieces === 1 ? "piece" : "pieces"}${hasPrediction ? " of error" : ""}`;
  return hasPrediction ? `No voxel is wrong${view.type ? " in this way" : ""}.` : "";
}

/** Return the crosshair's voxel and the scan's window, or an empty text if the row has no panes. */
function formatViewStatus(rowInfo, view) {
  if (!rowInfo.planes) return "";
  const scanWindow = getScanWindow(rowInfo, view)?.map((value) => formatQuantity(value, 0));
  return `voxel ${view.at.join(", ")}${scanWindow ? `; level ${scanWindow[0]}, width ${scanWindow[1]}` : ""}`;
}

/** Create the heading of `panel`: its title and its scores. It wraps between scores, not inside one. */
function createPanelHeading(panel) {
  const heading = createElement("p");
  heading.append(createElement("b", panel.title), ...panel.scores.split(/(?<=,) /).flatMap((score) => [" ", createElement("span", score)]));
  if (panel.drawn && panel.note) heading.append(" ", createElement("span", panel.note, "note"));
  return heading;
}

/** Show the legend's entries for the visible layer, or none if the row has no panes. */
function updateLegend(rowInfo, view) {
  const layer = rowInfo.planes && getVisibleLayer(rowInfo, view);
  for (const entry of getElement("legend").children) entry.hidden = !entry.dataset.layers.split(" ").includes(layer);
  getElement("scale").textContent = rowInfo.planes ? `Surface distance, 0 to ${formatLength(formatQuantity(rowInfo.largest, 1), rowInfo.unit)}` : "";
}
