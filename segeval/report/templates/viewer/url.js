// The URL fragment, which stores the view and the state of the list for reload, Back and links.
const FILTER_KEYS = { search: "search", structure: "only", status: "status" }; // control name → fragment key
const NUMBER_COUNTS = { at: 3, centre: 3, window: 2, width: 1 }; // of the numeric keys of the view

/** Return the URL fragment for `view`, and for the filters and sort order of `table`, which is named `tableName`. */
function buildUrlFragment(view, tableName, { controls, sortOrder }) {
  /** Join a value or an array with commas, rounding numbers to 6 significant digits. */
  const formatValue = (value) => [value].flat().map((item) => (typeof item === "number" ? Number(item.toPrecision(6)) : item)).join(",");
  const filters = Object.fromEntries(Object.entries(FILTER_KEYS).map(([name, key]) => [key, controls[name].value]));
  const entries = Object.entries({ ...view, list: tableName, ...filters, sort: sortOrder.heading, direction: sortOrder.direction });
  return `#${new URLSearchParams(entries.filter(([, value]) => (value ?? "") !== "").map(([key, value]) => [key, formatValue(value)]))}`;
}

/** Set the filters and the sort order of `table` from the fragment's `parameters`. */
function restoreTableState(table, parameters) {
  for (const [name, key] of Object.entries(FILTER_KEYS)) table.controls[name].value = parameters[key] ?? "";
  const sortOrder = { heading: parameters.sort ?? table.sortOrder.heading, direction: Number(parameters.direction ?? table.sortOrder.direction) };
  if (JSON.stringify(sortOrder) === JSON.stringify(table.sortOrder)) table.applyFilters();
  else table.sortBy(sortOrder.heading, sortOrder.direction);
}

/** Return the keys of the view that the fragment's `parameters` set, without malformed numbers. */
function parseViewOverrides(parameters) {
  const overrides = { layer: parameters.layer ?? "errors", type: parameters.type ?? "", window: undefined };
  for (const [key, count] of Object.entries(NUMBER_COUNTS)) {
    const numbers = parameters[key]?.split(",").map(Number) ?? [];
    if (numbers.length === count && numbers.every(Number.isFinite)) overrides[key] = count > 1 ? numbers : numbers[0];
  }
  return overrides;
}
