// The linked slice panes. The server renders each slice; a pane fetches it and changes the shared view.
const MIN_VIEW_VOXELS = 4;
const MAX_VIEW_WIDTH = 1e5; // in the length unit
const token = new URLSearchParams(location.search).get("token");

/** GET `path` with `query` and the access token. Return the response, or throw with the server's message. */
async function fetchFromServer(path, query = {}) {
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, token })}`).catch(() => null);
  if (!response?.ok) throw new Error(response ? await response.text() : "segeval view has stopped. Start it again.");
  return response;
}

/** Return `value` limited to the range from `minimum` to `maximum`. */
const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

/** Return the scan's [level, width]: the user's if there is one, or else the row's default. Undefined without a scan. */
const getScanWindow = (rowInfo, view) => rowInfo.defaultWindow && (view.window ?? rowInfo.defaultWindow);

/** Return the layer to render. Without a scan, "errors" replaces "scan", which would be black. */
const getVisibleLayer = (rowInfo, view) => (view.layer === "scan" && !rowInfo.defaultWindow ? "errors" : view.layer);

/** A canvas that shows one plane of one panel. */
class Pane {
  /** All panes share `rowInfo` and `view` (see page.js). */
  constructor(panelIndex, planeIndex, rowInfo, view) {
    Object.assign(this, { panelIndex, planeIndex, rowInfo, view, plane: rowInfo.planes[planeIndex] });
    this.canvas = Object.assign(createElement("canvas"), { tabIndex: 0, ariaLabel: `${rowInfo.panels[panelIndex].title}, ${this.plane.name}` });
    this.slice = null; // the last loaded `image`, and the `query` that returned it
  }

  /** The [width, height] in CSS pixels. */
  get size() {
    return [this.canvas.clientWidth || 1, this.canvas.clientHeight || 1];
  }

  get projection() {
    return new Projection(this.plane, this.rowInfo.spacing, this.view, this.size);
  }

  /** The parameters of the slice request. They do not change when the crosshair moves within the slice. */
  get query() {
    const { rowInfo, view, size } = this;
    const scanWindow = getScanWindow(rowInfo, view);
    return {
      model: view.model,
      case: view.case,
      structure: view.structure,
      panel: this.panelIndex,
      plane: this.planeIndex,
      at: view.at.map((index, axis) => (axis === this.plane.normal ? index : 0)),
      centre: [...view.centre],
      width: (view.width * Math.max(...size)) / Math.min(...size), // the square image covers the longer side
      layer: getVisibleLayer(rowInfo, view),
      type: view.type,
      ...(scanWindow && { window: scanWindow }),
    };
  }

  /** Repaint, then fetch the current slice. One request is pending at a time, so fast scrolling skips slices. */
  async refreshImage() {
    this.repaintCanvas();
    if (this.isBusy) return;
    this.isBusy = true;
    try {
      while (this.canvas.isConnected && JSON.stringify(this.slice?.query) !== JSON.stringify(this.query)) {
        const { query } = this;
        this.slice = { query, image: await createImageBitmap(await (await fetchFromServer("picture", query)).blob()) };
        this.repaintCanvas();
      }
    } catch (error) {
      this.slice = null;
      this.repaintCanvas();
      if (this.canvas.isConnected) getElement("note").textContent = error.message;
    }
    this.isBusy = false;
  }

  /** Paint the slice and the crosshair at the screen's resolution. */
  repaintCanvas() {
    [this.canvas.width, this.canvas.height] = this.size.map((length) => Math.round(length * devicePixelRatio));
    this.canvas.dataset.slice = this.slice?.query.at[this.plane.normal] ?? "";
    if (!this.slice) return;
    const context = this.canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    this.paintSlice(context);
    paintCrosshair(context, this.projection, this.view.at);
  }

  /** Paint the loaded slice and its labels onto `context`, in CSS pixels. */
  paintSlice(context) {
    const { projection, rowInfo } = this;
    const sliceIndex = this.slice.query.at[this.plane.normal];
    paintSliceImage(context, projection, this.slice);
    if (rowInfo.lesionBounds) paintLesionBox(context, projection, rowInfo.lesionBounds, sliceIndex);
    paintOrientationLetters(context, projection);
    paintSliceName(context, projection, rowInfo.planes.length > 1 ? sliceIndex : null);
    paintScaleBar(context, projection, rowInfo.unit);
  }

  /** Return the voxel coordinates under the pointer of `event`. */
  getPointerVoxel(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return this.projection.toVoxel([event.clientX - left, event.clientY - top], this.view.at[this.plane.normal]);
  }

  /** Move the crosshair to the voxel of the volume that is nearest to the coordinates `voxel`. */
  moveCrosshair(voxel) {
    const [lower, upper] = this.rowInfo.bounds;
    this.view.at = voxel.map((index, axis) => clamp(Math.round(index), lower[axis], upper[axis] - 1));
  }

  /** Move the crosshair by `sliceCount` slices along this plane's normal. */
  scrollSlices(sliceCount) {
    this.moveCrosshair(this.view.at.map((index, axis) => (axis === this.plane.normal ? index + sliceCount : index)));
  }

  /** Magnify the view by `factor`. The coordinates `anchorVoxel` stay at the same pixel in every pane. */
  zoomView(factor, anchorVoxel = this.view.at) {
    const width = clamp(this.view.width / factor, MIN_VIEW_VOXELS * Math.min(...this.rowInfo.spacing), MAX_VIEW_WIDTH);
    this.view.centre = anchorVoxel.map((anchor, axis) => anchor + ((this.view.centre[axis] - anchor) * width) / this.view.width);
    this.view.width = width;
  }

  /** Move the view's centre right and down by the two `offsets`, in CSS pixels. */
  panView(offsets) {
    const pixel = this.size.map((length, direction) => length / 2 + offsets[direction]);
    this.view.centre = this.projection.toVoxel(pixel, this.view.centre[this.plane.normal]);
  }

  /** Add `levelShift` window widths to the window's level, and multiply its width by exp(`logWidthScale`). */
  adjustWindow(levelShift, logWidthScale) {
    const [level, width] = getScanWindow(this.rowInfo, this.view) ?? [];
    if (width) this.view.window = [level + levelShift * width, width * Math.exp(logWidthScale)];
  }
}
