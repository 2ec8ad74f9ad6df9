// A table of up to a million rows. It sorts and filters row indices, and renders one page of them.
"use strict";

const SEVERITY_HEADING = "× limit";
const SEVERITY_DESCRIPTION = "The row's worst score as a multiple of its limit: HD95 ÷ the largest acceptable HD95, or (1 − Dice) ÷ (1 − the lowest acceptable Dice). "
  + "Over 1 is beyond the limit, as is a missed or false lesion. ∞: the row could not be scored.";

/** Return the element with `id`, or null. */
const getElement = (id) => document.getElementById(id);

/** Create a `tag` element with `text` and `className`. */
function createElement(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const SEPARATOR_PATTERN = "[\\s_\\-,:;()/]";

/**
 * Return a case-insensitive RegExp for the consecutive search terms in `phrase`. An integer term matches a whole
 * number, so "case 2" finds case_02 but not case_21. Any other term matches a substring, so "T1" finds T1 and T12.
 */
function buildSearchPattern(phrase) {
  const patterns = phrase.map((term) => {
    if (/^\d+$/.test(term)) return `(?<!\\d\\.?)0*${term.replace(/^0+(?=\d)/, "")}(?!\\.?\\d)`;
    const segments = term.split(new RegExp(SEPARATOR_PATTERN)).map((segment) => segment.replace(/[.*+?^${}|[\]\\]/g, "\\$&"));
    return segments.join(SEPARATOR_PATTERN).replace(/(?<![\d.])(?=[1-9])/g, "0*");
  });
  return new RegExp(patterns.join(`${SEPARATOR_PATTERN}*`), "i");
}

/**
 * Split `query` into phrases, and return a row predicate for each. A phrase is the longest run of terms for which
 * `buildPredicate(phrase)` is not null, so "case 2 label 14" is two phrases.
 */
function parseQuery(query, buildPredicate) {
  const predicates = [];
  for (const terms = query.match(/\S+/g) ?? []; terms.length; ) {
    let length = terms.length;
    while (length > 1 && !buildPredicate(terms.slice(0, length))) length--;
    predicates.push(buildPredicate(terms.splice(0, length)) ?? (() => false));
  }
  return predicates;
}

/**
 * Decode one column from `encode_columns` in row_data.py, adding `getText(row)` and `getSortKey(row)`.
 * A text column has `names`, which its `values` index. A numeric column has fixed-point `values`.
 */
function decodeColumn({ heading, names, decimals, bits, data }) {
  const binary = atob(data);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  const values = new { 16: Int16Array, 32: Int32Array, 64: Float64Array }[bits](bytes.buffer);
  if (names) {
    const collator = new Intl.Collator("en", { numeric: true });
    const ranks = [];
    [...names.keys()].sort((a, b) => collator.compare(names[a], names[b])).forEach((index, rank) => (ranks[index] = rank));
    // A search phrase may start with the heading. A numeric structure name also matches "label N".
    const searchTexts = names.map((name) => `${heading}${/^\d+$/.test(name) && heading === "structure" ? " label" : ""} ${name}`);
    return { heading, names, values, searchTexts, getText: (row) => names[values[row]], getSortKey: (row) => ranks[values[row]] };
  }
  const limit = 2 ** (bits - 1);
  /** Return the number in `row`. The integer type's minimum encodes NaN, and its maximum infinity. */
  const getSortKey = (row) => (values[row] === -limit ? NaN : values[row] === limit - 1 ? Infinity : values[row] / 10 ** decimals);
  /** Return the number in `row` as text; empty for NaN. */
  const getText = (row) => (Number.isNaN(getSortKey(row)) ? "" : getSortKey(row) === Infinity ? "∞" : getSortKey(row).toFixed(decimals));
  return { heading, values, decimals, getText, getSortKey };
}

/** Return the nodes of `name`, with line break opportunities between its words and numbers. */
const splitAtWordBreaks = (name) => name.split(/(?<=[_\-/])|(?<=\p{L})(?=\d{3})/u).flatMap((segment) => [segment, createElement("wbr")]);

/** Create the body cell of `column` in `row`. */
function createBodyCell(column, row) {
  const text = column.getText(row);
  if (column.heading !== "case" && column.heading !== "structure") return createElement("td", text, column.names ? "text" : "");
  const cell = createElement("td", "", "text");
  cell.append(...splitAtWordBreaks(text));
  return cell;
}

/** A sortable, searchable and paginated table. A `row` is an index into the unsorted columns. */
class RowTable {
  /**
   * Fill the table.html markup in `root` with `encodedColumns`. Nothing is rendered until `sortBy`.
   * `onSelect(row)` is called when the user picks a row, and `onChange()` after they sort or filter.
   */
  constructor(root, encodedColumns, { pageSize, onSelect, onChange = () => {} }) {
    Object.assign(this, { root, pageSize, onSelect, onChange, page: 0, selectedRow: null });
    this.columns = encodedColumns.map(decodeColumn);
    this.allRows = new Int32Array(this.columns[0]?.values.length ?? 0).map((_, row) => row);
    this.controls = Object.fromEntries([...root.querySelectorAll("[name]")].map((control) => [control.name, control]));
    this.table = root.querySelector("table");
    this.table.tHead.rows[0].append(...this.columns.map((column) => this.createHeaderCell(column)));
    for (const name of ["structure", "status"]) {
      const column = this.getColumn(name);
      for (const index of [...new Set(column?.values)].sort((a, b) => a - b)) this.controls[name].add(new Option(column.names[index]));
    }
    for (const name of ["search", "structure", "status"]) this.controls[name].oninput = () => (this.applyFilters(), onChange());
    this.controls.previous.onclick = () => this.renderPage(this.page - 1);
    this.controls.next.onclick = () => this.renderPage(this.page + 1);
  }

  /** Return the column with `heading`, or undefined. */
  getColumn(heading) {
    return this.columns.find((column) => column.heading === heading);
  }

  /** Create the header cell of `column`. A click sorts by it, and a second click reverses the order. */
  createHeaderCell(column) {
    const cell = createElement("th", "", column.names ? "text" : "");
    const button = cell.appendChild(createElement("button"));
    button.append(...splitAtWordBreaks(column.heading));
    if (column.heading === SEVERITY_HEADING) button.title = SEVERITY_DESCRIPTION;
    button.onclick = () => {
      this.sortBy(column.heading, this.sortOrder.heading === column.heading ? -this.sortOrder.direction : 1);
      this.onChange();
    };
    return cell;
  }

  /** Sort by the column with `heading`. `direction` is 1 for ascending or -1 for descending. */
  sortBy(heading, direction) {
    const sortColumn = this.getColumn(heading);
    this.sortOrder = { heading, direction };
    this.columns.forEach((column, index) => {
      this.table.tHead.rows[0].cells[index].ariaSort = column !== sortColumn ? null : direction > 0 ? "ascending" : "descending";
    });
    // Empty cells sort last in both directions.
    const keys = new Float64Array(this.allRows.length).map((_, row) => direction * (sortColumn?.getSortKey(row) ?? 0));
    keys.forEach((key, row) => Number.isNaN(key) && (keys[row] = Infinity));
    this.sortedRows = this.allRows.slice().sort((a, b) => keys[a] - keys[b] || a - b);
    this.applyFilters();
  }

  /** Return a predicate for the rows with a cell that matches the terms in `phrase`, or null if none can. */
  buildPhrasePredicate(phrase) {
    const [predicates, pattern] = [[], buildSearchPattern(phrase)];
    for (const column of this.columns) {
      if (column.names) {
        const isMatch = (phrase[1] ? column.searchTexts : column.names).map((text) => pattern.test(text));
        if (isMatch.includes(true)) predicates.push((row) => isMatch[column.values[row]]);
      } else if (phrase.length === 1 && /^\d+\.\d+$/.test(phrase[0])) {
        // A decimal matches as a prefix: 0.8 finds magnitudes from 0.8 up to 0.9.
        const [minimum, step] = [Number(phrase[0]), 10 ** -phrase[0].split(".")[1].length];
        predicates.push((row) => Math.abs(column.getSortKey(row)) >= minimum && Math.abs(column.getSortKey(row)) < minimum + step - 1e-9);
      }
    }
    if (!predicates.length && /^\d+$/.test(phrase.join(" "))) {
      return (row) => this.columns.some((column) => !column.names && Math.trunc(column.getSortKey(row)) === Number(phrase[0]));
    }
    return predicates.length ? (row) => predicates.some((predicate) => predicate(row)) : null;
  }

  /** Set `visibleRows` from the search box and the two drop-down lists, and render the first page. */
  applyFilters() {
    const predicates = parseQuery(this.controls.search.value, (phrase) => this.buildPhrasePredicate(phrase));
    for (const name of ["structure", "status"]) {
      const [column, optionIndex] = [this.getColumn(name), this.controls[name].selectedIndex];
      if (optionIndex <= 0) continue;
      const nameIndex = column.names.indexOf(this.controls[name].options[optionIndex].textContent);
      predicates.push((row) => column.values[row] === nameIndex);
    }
    this.visibleRows = predicates.length ? this.sortedRows.filter((row) => predicates.every((predicate) => predicate(row))) : this.sortedRows;
    this.renderPage(0);
  }

  /** Render the zero-based `page` of `visibleRows`, with `pageSize` rows per page. */
  renderPage(page = this.page, pageSize = this.pageSize) {
    const start = (this.page = page) * pageSize;
    const rowElements = [...this.visibleRows.subarray(start, start + pageSize)].map((row) => {
      const rowElement = createElement("tr", "", row === this.selectedRow ? "chosen" : "");
      rowElement.append(...this.columns.map((column) => createBodyCell(column, row)));
      rowElement.tabIndex = 0;
      rowElement.onclick = () => this.onSelect(row);
      rowElement.onkeydown = (event) => {
        if (event.key !== "Enter") return;
        event.preventDefault(); // or Enter would also activate a button that `onSelect` focuses
        this.onSelect(row);
      };
      return rowElement;
    });
    this.table.tBodies[0].replaceChildren(...rowElements);
    const total = this.visibleRows.length.toLocaleString("en");
    this.root.querySelector(".position").textContent = rowElements.length ? `${start + 1}–${start + rowElements.length} of ${total}` : "no rows";
    this.controls.previous.disabled = page === 0;
    this.controls.next.disabled = start + pageSize >= this.visibleRows.length;
  }

  /**
   * Highlight `row`, render its page and scroll the table to it, unless it is filtered out.
   * If a row had the keyboard focus, `row` receives it. Does not call `onSelect` or scroll the document.
   */
  highlightRow(row) {
    this.selectedRow = row;
    const index = this.visibleRows.indexOf(row);
    const hadFocus = this.table.tBodies[0].contains(document.activeElement);
    this.renderPage(index < 0 ? this.page : Math.floor(index / this.pageSize));
    const rowElement = this.table.querySelector(".chosen");
    if (!rowElement) return;
    if (hadFocus) rowElement.focus({ preventScroll: true });
    // The sticky header covers the top of the container.
    const container = this.table.parentNode;
    const maxScrollTop = rowElement.offsetTop - this.table.tHead.offsetHeight;
    const minScrollTop = rowElement.offsetTop + rowElement.offsetHeight + 1 - container.clientHeight;
    container.scrollTop = Math.min(Math.max(container.scrollTop, minScrollTop), maxScrollTop);
  }
}
