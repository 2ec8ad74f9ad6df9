// The dialog that shows the image of one row of a run's report. Requires table.js.

/** Quote `argument` for a POSIX shell, if it needs quoting. */
const quoteShellArgument = (argument) => (/^[\w.=+/-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`);

/** A modal dialog for the rows of a `RowTable`. It has a history entry, so Back closes it without scrolling. */
class RowPreview {
  constructor(table) {
    Object.assign(this, { table, dialog: getElement("preview"), savedState: null });
    getElement("previous-row").onclick = () => this.showAdjacentRow(-1);
    getElement("next-row").onclick = () => this.showAdjacentRow(1);
    getElement("close-preview").onclick = () => this.dialog.close();
    this.dialog.onkeydown = (event) => {
      const offset = { ArrowLeft: -1, k: -1, ArrowRight: 1, j: 1 }[event.key];
      if (offset && !(event.altKey || event.ctrlKey || event.metaKey)) this.showAdjacentRow(offset);
    };
    this.dialog.onclose = () => !this.dialog.open && history.state && history.back();
    for (const type of ["popstate", "pageshow"]) addEventListener(type, () => (history.state ? this.renderRow(history.state.row) : this.restorePage()));
  }

  /** Close the dialog, and restore the scroll position and the focus that `renderRow` saved. */
  restorePage() {
    if (!this.savedState) return;
    const { top, focusedElement } = this.savedState;
    this.savedState = null;
    this.dialog.close();
    // Deferred, because Chromium scrolls to the URL's fragment after popstate. Row elements are replaced on rendering.
    setTimeout(() => {
      scrollTo({ top });
      (focusedElement.isConnected ? focusedElement : this.table.table.querySelector(".chosen"))?.focus({ preventScroll: true });
    });
  }

  /** Open the dialog on `row`, and record that in the history. */
  showRow(row) {
    history[history.state ? "replaceState" : "pushState"]({ row }, "");
    this.renderRow(row);
  }

  /** Show the visible row that is `offset` rows after the selected one, if there is one. */
  showAdjacentRow(offset) {
    const { visibleRows, selectedRow } = this.table;
    const row = visibleRows[visibleRows.indexOf(selectedRow) + offset];
    if (row !== undefined) this.showRow(row);
  }

  /** Fill the dialog with the card of `row` and the command that opens it in the viewer. */
  renderRow(row) {
    const getCellText = (heading) => this.table.getColumn(heading).getText(row);
    const selector = `article[data-row="${row}"]`;
    const card = document.querySelector(`#worst ${selector}`) ?? getElement("compact-cards").content.querySelector(selector);
    const notice = [
      createElement("h3", `${getCellText("structure")} in ${getCellText("case")}`),
      createElement("p", `This file has no image of that row. Its status is ${getCellText("status")}, and its ${SEVERITY_HEADING} is ${getCellText(SEVERITY_HEADING)}.`),
    ];
    getElement("preview-card").replaceChildren(...(card ? [card.cloneNode(true)] : notice));
    const options = ["case", "structure"].map((heading) => quoteShellArgument(`--${heading}=${getCellText(heading)}`));
    getElement("command").lastElementChild.textContent = `segeval view . ${options.join(" ")}`;
    this.savedState ??= { top: scrollY, focusedElement: document.activeElement };
    this.table.highlightRow(row);
    if (!this.dialog.open) this.dialog.showModal();
  }
}
