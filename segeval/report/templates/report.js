// The report's row table, search boxes, scroll hints and print layout. Requires table.js and preview.js.
const MAX_PRINTED_ROWS = 500;
const PRINTED_LINE_LENGTH = 112; // characters across a page of A4 or Letter
const MIN_ROWS_FOR_SEARCH = 12;

// Null in the reports of a comparison and of an agreement study.
const rowTable = getElement("data")
  && new RowTable(getElement("rows"), JSON.parse(getElement("data").textContent), { pageSize: 25, onSelect: (row) => preview.showRow(row) });
const preview = rowTable && new RowPreview(rowTable);
if (rowTable) {
  rowTable.sortBy(SEVERITY_HEADING, -1);
  // After Back, the browser restores the controls' values without an input event.
  addEventListener("pageshow", () => setTimeout(() => rowTable.applyFilters()));
  for (const link of document.querySelectorAll("#headline a")) {
    link.onclick = (event) => (event.preventDefault(), preview.showRow(findWorstRow(Number(link.dataset.structure))));
  }
}

/** Return the worst scored row of the structure at `structureIndex`, or its first row if none is scored. */
function findWorstRow(structureIndex) {
  const [structures, severities] = [rowTable.getColumn("structure").values, rowTable.getColumn(SEVERITY_HEADING)];
  const getSeverity = (row) => (Number.isFinite(severities.getSortKey(row)) ? severities.getSortKey(row) : -1);
  return rowTable.allRows.filter((row) => structures[row] === structureIndex).reduce((a, b) => (getSeverity(b) > getSeverity(a) ? b : a));
}

/** Insert a search box and an expand button above the static `table`, if it has at least MIN_ROWS_FOR_SEARCH rows. */
function addTableControls(table) {
  const rowElements = [...table.tBodies[0].rows];
  if (rowElements.length < MIN_ROWS_FOR_SEARCH) return;
  const input = Object.assign(createElement("input"), { type: "search", placeholder: "Search", ariaLabel: "Search", autocomplete: "off" });
  const textsByRow = rowElements.map((rowElement) => [...rowElement.querySelectorAll("td, td *")].map((element) => element.firstChild?.nodeValue ?? ""));
  /** Return a predicate for the rows with a text that matches `phrase`, or null if there is none. */
  const buildPredicate = (phrase) => {
    const pattern = buildSearchPattern(phrase);
    const isMatch = textsByRow.map((texts) => texts.some((text) => pattern.test(phrase[1] && /^\d+$/.test(text) ? `label ${text}` : text)));
    return isMatch.includes(true) ? (row) => isMatch[row] : null;
  };
  input.oninput = () => {
    const predicates = parseQuery(input.value, buildPredicate);
    rowElements.forEach((rowElement, row) => (rowElement.hidden = !predicates.every((predicate) => predicate(row))));
  };
  const expandButton = createElement("button", `Show all ${rowElements.length} rows`);
  expandButton.hidden = table.parentNode.scrollHeight <= table.parentNode.clientHeight;
  expandButton.onclick = () => (table.parentNode.classList.add("expanded"), expandButton.remove());
  const controls = createElement("div", "", "controls");
  controls.append(input, expandButton);
  table.parentNode.before(controls);
}
document.querySelectorAll("table:not(.rows)").forEach(addTableControls);

/** Insert a button above `table` that counts the columns beyond its right edge, and scrolls to them. */
function addScrollHint(table) {
  const container = table.parentNode;
  const button = createElement("button", "", "scroll-hint");
  const listClippedCells = () => [...table.tHead.rows[0].cells].filter((cell) => cell.getBoundingClientRect().right > container.getBoundingClientRect().right + 1);
  const updateButton = () => {
    const clippedCount = listClippedCells().length;
    button.hidden = container.scrollWidth <= container.clientWidth + 1;
    button.textContent = clippedCount ? `${clippedCount} more column${clippedCount > 1 ? "s" : ""} ›` : "‹ first columns";
  };
  button.onclick = () => {
    const [cell] = listClippedCells();
    const stickyCells = [...table.tHead.rows[0].cells].filter((heading) => getComputedStyle(heading).left !== "auto");
    const stickyWidth = stickyCells.reduce((width, heading) => width + heading.offsetWidth, 0);
    container.scrollTo({ left: cell ? Math.max(cell.offsetLeft - stickyWidth, container.scrollLeft + 40) : 0 });
  };
  container.onscroll = updateButton;
  container.before(button);
  // Deferred, because showing the button can resize the container.
  const observer = new ResizeObserver(() => requestAnimationFrame(updateButton));
  for (const element of [container, table]) observer.observe(element);
}
document.querySelectorAll("table").forEach(addScrollHint);

/** Return copies of `table` that each fit the page width and repeat its first `data-lead` columns. */
function splitTableForPrint(table) {
  const [headerRow, ...bodyRows] = table.rows;
  const keyColumnCount = Number(table.dataset.lead ?? 1);
  const widths = [...headerRow.cells].map((heading, index) => {
    const maxWordLength = Math.max(...heading.textContent.split(" ").map((word) => word.length));
    const maxLength = bodyRows.reduce((length, row) => Math.max(length, row.cells[index].textContent.trim().length), maxWordLength);
    return 2.5 + Math.min(maxLength, 26);
  });
  const availableWidth = PRINTED_LINE_LENGTH - widths.slice(0, keyColumnCount).reduce((a, b) => a + b, 0);
  const columnGroups = [[]];
  for (let index = keyColumnCount, usedWidth = 0; index < widths.length; usedWidth += widths[index++]) {
    if (usedWidth && usedWidth + widths[index] > availableWidth) {
      columnGroups.push([]);
      usedWidth = 0;
    }
    columnGroups.at(-1).push(index);
  }
  return columnGroups.map((group) => {
    const copy = table.cloneNode(true);
    copy.removeAttribute("id");
    copy.className = "printed";
    // Chromium does not paint buttons in the header that it repeats on each page.
    for (const button of copy.querySelectorAll("button")) button.replaceWith(...button.childNodes);
    for (const row of copy.rows) {
      row.hidden = false;
      [...row.cells].forEach((cell, index) => index < keyColumnCount || group.includes(index) || cell.remove());
    }
    return copy;
  });
}

/** Remove the tables that `splitTableForPrint` created. */
function removePrintedTables() {
  document.querySelectorAll(".printed").forEach((copy) => copy.remove());
}

let detailsExpandedForPrint = [];
addEventListener("beforeprint", () => {
  removePrintedTables();
  detailsExpandedForPrint = [...document.querySelectorAll("details:not([open])")];
  detailsExpandedForPrint.forEach((details) => (details.open = true));
  const page = rowTable?.page;
  rowTable?.renderPage(0, MAX_PRINTED_ROWS);
  for (const table of document.querySelectorAll("table")) table.after(...splitTableForPrint(table));
  if (rowTable) {
    const [printedCount, rowCount] = [Math.min(rowTable.visibleRows.length, MAX_PRINTED_ROWS), rowTable.allRows.length];
    getElement("print-note").textContent = printedCount < rowCount ? `Printed: ${printedCount} of ${rowCount} rows, as filtered and sorted. cases.csv has all.` : "";
    rowTable.renderPage(page);
  }
});
addEventListener("afterprint", () => {
  removePrintedTables();
  detailsExpandedForPrint.forEach((details) => (details.open = false));
});
