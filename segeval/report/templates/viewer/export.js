// The saved PNG: a title, a row of planes per panel, and the legend. It is light in either theme.
// Lengths are in CSS pixels, before EXPORT_SCALE.
const EXPORT_SCALE = 2;
const EXPORT_MIN_WIDTH = 600;
const EXPORT_MARGIN = 8;
const EXPORT_LINE_HEIGHT = 19;
const EXPORT_PANE_GAP = 2;

/** A white page that is filled from top to bottom. Its height is known only at the end, so painting is deferred. */
class Figure {
  /** `width` excludes the margins. */
  constructor(width) {
    Object.assign(this, { width, blocks: [], canvas: createElement("canvas") });
    this.context = this.canvas.getContext("2d");
  }

  /** Append a block of `height`, which `paint(context)` paints with its top left corner at the origin. */
  addBlock(height, paint) {
    this.blocks.push({ height, paint });
  }

  /** Append `text`, wrapped at spaces. Empty text adds nothing. */
  addText(text, fontWeight = "normal") {
    this.context.font = formatExportFont(fontWeight);
    const words = text.split(" ").filter(Boolean);
    for (const lineWords of wrapItems(words, (word) => this.context.measureText(`${word} `).width, this.width)) {
      this.addBlock(EXPORT_LINE_HEIGHT, (context) => paintExportText(context, lineWords.join(" "), 0, fontWeight));
    }
  }

  /** Append the slices of `panes` side by side, without the crosshair. */
  addPanes(panes) {
    if (!panes.length) return;
    this.addBlock(panes[0].size[1] + EXPORT_MARGIN, (context) => {
      for (const pane of panes) {
        context.save();
        context.clip(new Path2D(`M 0 0 h ${pane.size[0]} v ${pane.size[1]} H 0 Z`));
        if (pane.slice) pane.paintSlice(context);
        context.restore();
        context.translate(pane.size[0] + EXPORT_PANE_GAP, 0);
      }
    });
  }

  /** Append the page's legend `elements`, each as its swatch and its label. */
  addLegend(elements) {
    this.context.font = formatExportFont();
    const entries = elements.map(({ dataset, textContent: label }) => {
      const colours = dataset.colours.split(",");
      const swatchWidth = 11 * colours.length;
      return { colours, label, swatchWidth, width: swatchWidth + this.context.measureText(label).width + 20 };
    });
    for (const lineEntries of wrapItems(entries, (entry) => entry.width, this.width)) {
      this.addBlock(EXPORT_LINE_HEIGHT, (context) => lineEntries.forEach((entry) => (paintLegendEntry(context, entry), context.translate(entry.width, 0))));
    }
  }

  /** Paint the blocks, and return the PNG as a data URL. */
  renderDataUrl() {
    const { canvas, context } = this;
    const height = this.blocks.reduce((sum, block) => sum + block.height, 0);
    [canvas.width, canvas.height] = [this.width, height].map((length) => EXPORT_SCALE * (length + 2 * EXPORT_MARGIN));
    Object.assign(context, { fillStyle: "#fff" }).fillRect(0, 0, canvas.width, canvas.height);
    context.scale(EXPORT_SCALE, EXPORT_SCALE);
    context.translate(EXPORT_MARGIN, EXPORT_MARGIN);
    for (const block of this.blocks) {
      context.save();
      block.paint(context);
      context.restore();
      context.translate(0, block.height);
    }
    return canvas.toDataURL();
  }
}

/** Return the CSS font of the figure's text. */
const formatExportFont = (fontWeight = "normal") => `${fontWeight} 13px ${FONT_FAMILY}`;

/** Split `items` into lines of at most `maxWidth`, measured by `getWidth(item)`. A wider item has its own line. */
function wrapItems(items, getWidth, maxWidth) {
  const lines = [];
  let lineWidth = Infinity;
  for (const item of items) {
    if (lineWidth + getWidth(item) > maxWidth) {
      lines.push([]);
      lineWidth = 0;
    }
    lines.at(-1).push(item);
    lineWidth += getWidth(item);
  }
  return lines;
}

/** Paint one line of black `text` from `x`. */
function paintExportText(context, text, x, fontWeight) {
  Object.assign(context, { font: formatExportFont(fontWeight), fillStyle: "#000", textBaseline: "middle" });
  context.fillText(text, x, EXPORT_LINE_HEIGHT / 2);
}

/** Paint a swatch with a gradient through `colours`, followed by `label`. */
function paintLegendEntry(context, { colours, label, swatchWidth }) {
  const gradient = context.createLinearGradient(0, 0, swatchWidth, 0);
  colours.forEach((colour, index) => gradient.addColorStop(index / (colours.length - 1 || 1), colour));
  Object.assign(context, { fillStyle: gradient }).fillRect(0, 3, swatchWidth, 11);
  paintExportText(context, label, swatchWidth + 5);
}

/** Download the loaded `panes` with the page's texts. A panel that is not drawn appears with its scores and its note. */
function downloadPng(rowInfo, view, panes) {
  const figure = new Figure(Math.max(EXPORT_MIN_WIDTH, rowInfo.planes.length * (panes[0].size[0] + EXPORT_PANE_GAP)));
  figure.addText(formatTitle(view), "bold");
  figure.addText(formatCaption(rowInfo, view));
  figure.addText(getElement("note").textContent);
  rowInfo.panels.forEach((panel, panelIndex) => {
    figure.addText([panel.title, panel.scores].filter(Boolean).join(": "), "bold");
    figure.addText(panel.note);
    figure.addPanes(panes.filter((pane) => pane.panelIndex === panelIndex));
  });
  figure.addLegend([...getElement("legend").children].filter((element) => !element.hidden));
  Object.assign(createElement("a"), { href: figure.renderDataUrl(), download: `${view.case}-${view.structure}.png` }).click();
}
