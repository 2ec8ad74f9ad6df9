// Painting of one slice with its labels, for the page's panes and for the saved PNG.
const LABEL_SIZE = 12; // CSS pixels, whatever the pane's size
const FONT_FAMILY = "system-ui, sans-serif";

/**
 * Converts between voxel coordinates and the CSS pixels of a pane. A `direction` is 0 for horizontal
 * or 1 for vertical.
 */
class Projection {
  /** `size` is the pane's [width, height]. Its shorter side spans `view.width`, around `view.centre`. */
  constructor(plane, spacing, view, size) {
    Object.assign(this, { plane, spacing, size, centre: [...view.centre], pixelsPerUnit: Math.min(...size) / view.width });
  }

  /** Return the pixels per voxel in `direction`; negative if the voxel index decreases. */
  getVoxelSize(direction) {
    return this.plane.signs[direction] * this.spacing[this.plane.axes[direction]] * this.pixelsPerUnit;
  }

  /** Return the [x, y] of the 3-D coordinates `voxel`. */
  toPixel(voxel) {
    return this.plane.axes.map((axis, direction) => this.size[direction] / 2 + (voxel[axis] - this.centre[axis]) * this.getVoxelSize(direction));
  }

  /** Return the 3-D voxel coordinates of `pixel`, an [x, y] on the slice `sliceIndex`. */
  toVoxel(pixel, sliceIndex) {
    const voxel = Array(3).fill(sliceIndex);
    this.plane.axes.forEach((axis, direction) => {
      voxel[axis] = this.centre[axis] + (pixel[direction] - this.size[direction] / 2) / this.getVoxelSize(direction);
    });
    return voxel;
  }
}

/** Format `value` with `decimals` decimals, or with two significant digits if those would be fewer. */
function formatQuantity(value, decimals) {
  return value && Math.abs(value) < 10 ** (1 - decimals) ? value.toPrecision(2) : value.toFixed(decimals);
}

/** Join `length` and `unit`, as in "20 mm" or "20 pixels". */
const formatLength = (length, unit) => `${length} ${unit}${unit === "mm" || length === 1 ? "" : "s"}`;

/** Stroke the SVG path data `path` in white on a black outline, which is visible on any scan. */
function paintOutlinedPath(context, path, dashLengths = []) {
  for (const [strokeStyle, lineWidth, dashes] of [["#000", 3, []], ["#fff", 1.4, dashLengths]]) {
    Object.assign(context, { strokeStyle, lineWidth }).setLineDash(dashes);
    context.stroke(new Path2D(path));
  }
  context.setLineDash([]);
}

/** Paint `text` in white on a black outline, with its vertical middle at `y`. */
function paintLabel(context, text, x, y, textAlign = "center") {
  Object.assign(context, { font: `${LABEL_SIZE}px ${FONT_FAMILY}`, textAlign, textBaseline: "middle" });
  Object.assign(context, { fillStyle: "#fff", strokeStyle: "#000", lineWidth: 3, lineJoin: "round" });
  context.strokeText(text, x, y);
  context.fillText(text, x, y);
}

/** Paint the square `image` at the `centre` and `width` of its `query`, so that it follows a zoom or pan at once. */
function paintSliceImage(context, projection, { image, query }) {
  const [[x, y], side] = [projection.toPixel(query.centre), query.width * projection.pixelsPerUnit];
  context.imageSmoothingQuality = "high";
  context.drawImage(image, x - side / 2, y - side / 2, side, side);
}

/** Paint the letters of the plane's left, right, top and bottom edges. */
function paintOrientationLetters(context, { plane, size: [width, height] }) {
  const positions = [[8, height / 2], [width - 8, height / 2], [width / 2, 10], [width / 2, height - 8]];
  [...plane.sides].forEach((letter, index) => paintLabel(context, letter, ...positions[index]));
}

/** Paint the plane's name and `sliceIndex` (null for a 2-D image), on two lines if one would reach the top letter. */
function paintSliceName(context, { plane, size: [width] }, sliceIndex) {
  const words = sliceIndex === null ? [plane.name] : [plane.name, String(sliceIndex)];
  const lines = width < 190 ? words : [words.join(" ")];
  lines.forEach((line, index) => paintLabel(context, line, 4, 10 + index * (LABEL_SIZE + 1), "left"));
}

/** Paint a bar of 1, 2 or 5 times a power of ten in `unit`, at most 30% of the pane's width. */
function paintScaleBar(context, { pixelsPerUnit, size: [width, height] }, unit) {
  const maxLength = (0.3 * width) / pixelsPerUnit;
  const power = 10 ** Math.floor(Math.log10(maxLength));
  const length = Number((([5, 2].find((factor) => factor * power <= maxLength) ?? 1) * power).toPrecision(1));
  paintOutlinedPath(context, `M ${width - 5} ${height - 6} h ${-length * pixelsPerUnit}`);
  paintLabel(context, formatLength(length, unit), width - 5, height - 15, "right");
}

/** Paint a crosshair with a gap at `voxel`. */
function paintCrosshair(context, projection, voxel) {
  const [x, y] = projection.toPixel(voxel);
  paintOutlinedPath(context, `M ${x - 13} ${y} h 8 m 10 0 h 8 M ${x} ${y - 13} v 8 m 0 10 v 8`);
}

/** Paint a dashed box around the voxels from `lower` up to `upper`, if the slice `sliceIndex` cuts them. */
function paintLesionBox(context, projection, [lower, upper], sliceIndex) {
  const { normal } = projection.plane;
  if (sliceIndex < lower[normal] || sliceIndex >= upper[normal]) return;
  const corners = [lower, upper].map((corner) => projection.toPixel(corner.map((index) => index - 0.5)));
  const margin = 4;
  const [[left, right], [top, bottom]] = [0, 1].map((direction) => corners.map((corner) => corner[direction]).sort((a, b) => a - b));
  paintOutlinedPath(context, `M ${left - margin} ${top - margin} H ${right + margin} V ${bottom + margin} H ${left - margin} Z`, [4, 4]);
}
