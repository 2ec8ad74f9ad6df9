// The viewer's page: its two tables, the selected row, and the controls. It runs after the other scripts.
const TABLE_NAMES = ["rows", "lesions"];
const ROW_KEYS = ["model", "case", "structure"];
const tables = {};
let activeTableName = "rows";
// The state that all panes share. Its keys are those of the URL fragment: model, case, structure,
// piece (error component index), lesion ("side,number"), at (crosshair voxel), centre (in voxels),
// width (of a pane's shorter side, in the length unit), layer, type (the one error type shown), and
// window ([level, width], only if the user has set one).
let view = null;
let rowInfo = null; // the response of `Viewer.describe_row`; defaultWindow is added once the scan is loaded
let panes = [];
let latestRequestId = 0; // responses to earlier requests are discarded
let finishedRequestId = 0; // of the last row that has loaded, including its scan
let urlUpdateTimer = 0;

/** Resolve once `condition()` is true. */
async function waitUntil(condition) {
  while (!condition()) await new Promise((resolve) => setTimeout(resolve, 10));
}

/** Return true while the row, its scan or a slice is loading. */
const isLoading = () => finishedRequestId !== latestRequestId || panes.some((pane) => pane.isBusy);

/** Store the current state in the URL, with `method` "pushState" or "replaceState". */
function writeUrl(method) {
  clearTimeout(urlUpdateTimer);
  history[method](null, "", buildUrlFragment(view, activeTableName, tables[activeTableName]));
}

/** Update the URL after a debounce delay, because browsers rate-limit history changes. */
function scheduleUrlUpdate() {
  clearTimeout(urlUpdateTimer);
  urlUpdateTimer = setTimeout(() => writeUrl("replaceState"), 100);
}

/** Fit the panes to the window, and load their slices. */
function refreshPanes() {
  fitLayout(getElement("panels"), rowInfo?.planes?.length);
  panes.forEach((pane) => pane.refreshImage());
}

/** Update the controls, the panes and the URL from `view`. */
function handleViewChange() {
  getElement("layer").value = view.layer;
  getElement("type").value = view.type;
  getElement("where").textContent = formatViewStatus(rowInfo, view);
  getElement("reset-window").hidden = !(view.window && rowInfo.defaultWindow);
  updateLegend(rowInfo, view);
  refreshPanes();
  scheduleUrlUpdate();
}

/** Assign `changes` to `view` and show the result, if a row is open. */
function updateView(changes) {
  if (!view) return;
  Object.assign(view, changes);
  handleViewChange();
}

/** Show the table `requestedName`, or "rows" if that one is unknown or empty. */
function showTable(requestedName) {
  activeTableName = tables[requestedName]?.allRows.length ? requestedName : "rows";
  for (const name of TABLE_NAMES) {
    getElement(name).hidden = name !== activeTableName;
    getElement("tabs").querySelector(`[value=${name}]`).ariaPressed = name === activeTableName;
  }
}

/**
 * Fetch and show the row with `rowKey`. `selection` may hold a `piece` or a `lesion` to centre on.
 * `viewOverrides` replace keys of the resulting `view`. The layer, the type and the user's window carry over.
 */
async function loadRow(rowKey, selection = {}, viewOverrides = {}, addsHistoryEntry = true) {
  const requestId = ++latestRequestId;
  const type = viewOverrides.type ?? view?.type ?? "";
  const info = await fetchFromServer("row", { ...rowKey, ...selection, type }).then((response) => response.json(), (error) => ({ panels: [], error }));
  if (requestId !== latestRequestId) return;
  if (addsHistoryEntry && view) writeUrl("replaceState");
  const isSameRow = view?.case === rowKey.case && view.structure === rowKey.structure;
  rowInfo = { ...info, defaultWindow: isSameRow && info.planes ? rowInfo.defaultWindow : undefined };
  const retained = { layer: view?.layer ?? "errors", type, window: view?.window };
  view = { ...rowKey, piece: info.piece, lesion: selection.lesion, at: info.at, centre: info.centre, width: info.width, ...retained, ...viewOverrides };
  if (addsHistoryEntry) writeUrl("pushState");
  renderRow();
  if (Number(document.body.dataset.scans) && info.planes && !rowInfo.defaultWindow) await loadScan(requestId);
  if (requestId === latestRequestId) finishedRequestId = requestId;
}

/** Add the scan, which is slow to read, once the masks are painted. Stops if `requestId` is superseded. */
async function loadScan(requestId) {
  await waitUntil(() => requestId !== latestRequestId || !panes.some((pane) => pane.isBusy));
  if (requestId !== latestRequestId) return;
  const { at, centre, width } = rowInfo;
  try {
    const defaultWindow = await (await fetchFromServer("window", { ...getOpenRowKey(), at, centre, width })).json();
    if (requestId !== latestRequestId) return;
    rowInfo.defaultWindow = defaultWindow;
    handleViewChange();
  } catch (error) {
    if (requestId === latestRequestId) getElement("note").textContent = `${rowInfo.reason ?? ""} No scan. ${error.message}`.trim();
  }
}

/** Create the element of `panel`: its heading, and its panes or else the reason why it has none. */
function createPanelElement(panel, panelIndex) {
  const element = createElement("div", "", panel.title === rowInfo.subject ? "panel selected" : "panel");
  const planeContainer = createElement("div", "", "planes");
  if (panel.drawn) planeContainer.append(...panes.filter((pane) => pane.panelIndex === panelIndex).map((pane) => pane.canvas));
  else if (panel.note) planeContainer.append(createElement("p", panel.note, "note"));
  element.append(createPanelHeading(panel), planeContainer);
  return element;
}

/** Rebuild the title, the caption and the panes from `rowInfo`, keeping the keyboard focus. */
function renderRow() {
  getElement("title").textContent = formatTitle(view);
  getElement("note").textContent = rowInfo.error?.message ?? rowInfo.reason ?? "";
  getElement("piece").textContent = formatCaption(rowInfo, view);
  getElement("earlier").disabled = getElement("later").disabled = !rowInfo.pieces;
  getElement("whole").disabled = getElement("save").disabled = !rowInfo.planes;
  const focusedIndex = panes.findIndex((pane) => pane.canvas === document.activeElement);
  panes = rowInfo.panels.flatMap((panel, panelIndex) => (panel.drawn ? rowInfo.planes.map((_, planeIndex) => new Pane(panelIndex, planeIndex, rowInfo, view)) : []));
  panes.forEach((pane) => addPointerListeners(pane, handleViewChange));
  getElement("panels").replaceChildren(...rowInfo.panels.map(createPanelElement));
  panes[focusedIndex]?.canvas.focus({ preventScroll: true });
  handleViewChange();
}

/** Return the model, case and structure that identify a row, each from `getValue(key)`. */
const buildRowKey = (getValue) => Object.fromEntries(ROW_KEYS.map((key) => [key, getValue(key)]));

/** Return the model, case and structure of the open row. */
const getOpenRowKey = () => buildRowKey((key) => view[key]);

/** Return the lesion in `row` of the lesion table, as "side,number". */
const getLesionKey = (row) => ["side", "lesion"].map((heading) => tables.lesions.getColumn(heading).getText(row)).join(",");

/** Highlight and load `row` of the active table. */
function selectRow(row, addsHistoryEntry = true) {
  const table = tables[activeTableName];
  table.highlightRow(row);
  const selection = activeTableName === "lesions" ? { lesion: getLesionKey(row) } : {};
  loadRow(buildRowKey((heading) => table.getColumn(heading).getText(row)), selection, {}, addsHistoryEntry);
}

/** Select the visible row that is `offset` rows after the selected one, if there is one. */
function selectAdjacentRow(offset) {
  const { visibleRows, selectedRow } = tables[activeTableName];
  const row = visibleRows[visibleRows.indexOf(selectedRow) + offset];
  if (row !== undefined) selectRow(row);
}

/** Show the next smaller (`offset` 1) or larger (-1) error component. The server wraps the index. */
function selectAdjacentComponent(offset) {
  if (rowInfo?.pieces) loadRow(getOpenRowKey(), { piece: (view.piece ?? Math.min(-offset, 0)) + offset });
}

/** Return the first row of the active table with the names in `parameters` and, for a lesion, its key; or undefined. */
function findRow(parameters) {
  const table = tables[activeTableName];
  const expectedCells = ROW_KEYS.filter((key) => key in parameters).map((key) => [table.getColumn(key), parameters[key]]);
  return (expectedCells.length ? table.sortedRows : table.visibleRows).find((row) => (
    expectedCells.every(([column, text]) => column.getText(row) === text) && (activeTableName === "rows" || getLesionKey(row) === parameters.lesion)
  ));
}

/** Restore the state from the URL fragment. If it does not identify a row, select the first match. */
function restoreFromUrl() {
  clearTimeout(urlUpdateTimer);
  const parameters = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  showTable(parameters.list);
  restoreTableState(tables[activeTableName], parameters);
  const row = findRow(parameters);
  if (ROW_KEYS.every((key) => key in parameters)) {
    tables[activeTableName].highlightRow(row);
    const selection = Object.fromEntries(["piece", "lesion"].filter((key) => key in parameters).map((key) => [key, parameters[key]]));
    loadRow(buildRowKey((key) => parameters[key]), selection, parseViewOverrides(parameters), false);
  } else if (row === undefined) getElement("title").textContent = "No row";
  else selectRow(row, false);
}

/** Show the table `name`, scrolled to the open row or lesion if it has that. */
function switchTable(name) {
  showTable(name);
  if (view) tables[activeTableName].highlightRow(findRow(view));
  scheduleUrlUpdate();
}

/** Run the shortcut for a keyboard `event`. Pane shortcuts apply to the focused pane, the one under the pointer, or the first. */
function handleKeyDown(event) {
  if (isReservedKey(event)) return;
  const navigationAction = {
    n: () => selectAdjacentComponent(1),
    p: () => selectAdjacentComponent(-1),
    j: () => selectAdjacentRow(1),
    k: () => selectAdjacentRow(-1),
  }[event.key];
  const pane = panes.find(({ canvas }) => canvas === event.target) ?? panes.find(({ canvas }) => canvas.matches(":hover")) ?? panes[0];
  const paneAction = pane && getPaneKeyAction(pane, event);
  if (navigationAction || paneAction) event.preventDefault();
  navigationAction?.();
  if (paneAction) {
    paneAction();
    handleViewChange();
  }
}

/** Download the PNG once the row, its scan and every slice have loaded. */
async function savePng() {
  await waitUntil(() => !isLoading());
  if (panes.length) downloadPng(rowInfo, view, panes);
}

/** Connect the controls, the keyboard, the history and the window's size to their handlers. */
function addPageListeners() {
  addEventListener("keydown", handleKeyDown);
  addEventListener("popstate", restoreFromUrl);
  new ResizeObserver(() => requestAnimationFrame(refreshPanes)).observe(getElement("panels"));
  getElement("earlier").onclick = () => selectAdjacentComponent(-1);
  getElement("later").onclick = () => selectAdjacentComponent(1);
  getElement("layer").onchange = (event) => updateView({ layer: event.target.value });
  getElement("type").onchange = (event) => view && loadRow(getOpenRowKey(), {}, { type: event.target.value });
  getElement("whole").onclick = () => updateView(rowInfo?.whole);
  getElement("reset-window").onclick = () => updateView({ window: undefined });
  getElement("save").onclick = savePng;
  getElement("tabs").onclick = (event) => event.target.value && switchTable(event.target.value);
}

/** Fetch both tables, and restore the state in the URL. */
async function initializePage() {
  for (const name of TABLE_NAMES) {
    const encodedColumns = await (await fetchFromServer(name)).json();
    tables[name] = new RowTable(getElement(name), encodedColumns, { pageSize: 100, onSelect: selectRow, onChange: scheduleUrlUpdate });
    tables[name].sortBy(name === "rows" ? SEVERITY_HEADING : "volume_ml", -1);
    tables[name].controls.status.hidden = !tables[name].getColumn("status");
  }
  getElement("tabs").hidden = !tables.lesions.allRows.length;
  getElement("severity").hidden = !tables.rows.getColumn(SEVERITY_HEADING);
  addPageListeners();
  restoreFromUrl();
}

initializePage().catch((error) => (getElement("title").textContent = error.message));
