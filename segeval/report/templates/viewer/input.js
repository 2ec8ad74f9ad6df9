// Translation of wheel, pointer and keyboard events into changes of a pane's view.
// All distances are in CSS pixels.
const PIXELS_PER_DELTA_MODE = [1, 20, 120]; // a wheel delta is in pixels, lines or pages
const PIXELS_PER_NOTCH = 120; // of a mouse wheel
const PIXELS_PER_SLICE = 50; // on a trackpad; a larger delta counts as notches
const MIN_NOTCH_PIXELS = 4; // macOS reports this for one slow notch
const GESTURE_TIMEOUT_MS = 250;
const MAX_ZOOM_PIXELS = 22; // limits one notch to a factor of 1.25
const MIN_DRAG_PIXELS = 3;
const PAN_KEY_PIXELS = 25;

/** Converts wheel deltas to slices: one per notch of a mouse, and in proportion to the distance on a trackpad. */
class WheelAccumulator {
  remainder = 0; // in pixels
  previousTime = -Infinity;

  /** Add `delta` pixels at `time` in ms, and return the signed number of whole slices. */
  addDelta(delta, time) {
    const isNewGesture = time - this.previousTime > GESTURE_TIMEOUT_MS;
    this.previousTime = time;
    if (Math.abs(delta) >= (isNewGesture ? MIN_NOTCH_PIXELS : PIXELS_PER_SLICE)) {
      this.remainder = 0;
      return Math.sign(delta) * Math.max(1, Math.round(Math.abs(delta) / PIXELS_PER_NOTCH));
    }
    const total = delta * this.remainder < 0 ? delta : this.remainder + delta;
    this.remainder = total % PIXELS_PER_SLICE;
    return Math.trunc(total / PIXELS_PER_SLICE);
  }
}

/** Scroll the slices of `pane`, or zoom at the pointer if Ctrl or Meta is held. Browsers report a pinch as Ctrl + wheel. */
function handleWheel(pane, event, accumulator) {
  event.preventDefault();
  const delta = event.deltaY * PIXELS_PER_DELTA_MODE[event.deltaMode]; // Firefox reports pixels only if deltaY is read first
  if (event.ctrlKey || event.metaKey) pane.zoomView(Math.exp(-clamp(delta, -MAX_ZOOM_PIXELS, MAX_ZOOM_PIXELS) / 100), pane.getPointerVoxel(event));
  else pane.scrollSlices(-accumulator.addDelta(delta, event.timeStamp));
}

/** Track a pointer: a click moves the crosshair, a drag pans, and a right or Shift drag adjusts the window. */
function trackPointer(pane, downEvent, onViewChange) {
  const { canvas } = pane;
  let [previousEvent, isDragged] = [downEvent, false];
  canvas.setPointerCapture(downEvent.pointerId);
  canvas.onpointermove = (event) => {
    isDragged ||= Math.hypot(event.x - downEvent.x, event.y - downEvent.y) > MIN_DRAG_PIXELS;
    if (!isDragged) return;
    const [deltaX, deltaY] = [event.x - previousEvent.x, event.y - previousEvent.y];
    if (downEvent.button === 2 || downEvent.shiftKey) pane.adjustWindow(deltaY / 300, deltaX / 150);
    else pane.panView([-deltaX, -deltaY]);
    previousEvent = event;
    onViewChange();
  };
  // A touch that scrolls the page ends without pointerup, so it does not count as a click.
  canvas.onpointerup = () => {
    if (isDragged || downEvent.button) return;
    pane.moveCrosshair(pane.getPointerVoxel(downEvent));
    onViewChange();
  };
  canvas.onlostpointercapture = () => (canvas.onpointermove = canvas.onpointerup = null);
}

/** Make `pane` respond to the wheel and the pointer. `onViewChange()` follows each change. */
function addPointerListeners(pane, onViewChange) {
  const accumulator = new WheelAccumulator();
  pane.canvas.addEventListener("wheel", (event) => (handleWheel(pane, event, accumulator), onViewChange()), { passive: false });
  pane.canvas.onpointerdown = (event) => trackPointer(pane, event, onViewChange);
  pane.canvas.oncontextmenu = (event) => event.preventDefault();
}

/** Return the function that a keyboard event triggers in `pane`, or undefined. */
function getPaneKeyAction(pane, { key, shiftKey }) {
  const panDirection = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key];
  if (panDirection && (shiftKey || panDirection[0])) return () => pane.panView(panDirection.map((sign) => sign * PAN_KEY_PIXELS));
  return {
    ArrowUp: () => pane.scrollSlices(1),
    ArrowDown: () => pane.scrollSlices(-1),
    PageUp: () => pane.scrollSlices(10),
    PageDown: () => pane.scrollSlices(-10),
    "+": () => pane.zoomView(1.25),
    "=": () => pane.zoomView(1.25),
    "-": () => pane.zoomView(0.8),
    "[": () => pane.adjustWindow(-0.05, 0),
    "]": () => pane.adjustWindow(0.05, 0),
    ",": () => pane.adjustWindow(0, -0.1),
    ".": () => pane.adjustWindow(0, 0.1),
  }[key];
}

/** Return true if the browser or the focused control needs the keyboard `event`. A drop-down list keeps its arrows. */
function isReservedKey({ target, key, ctrlKey, metaKey, altKey }) {
  return ctrlKey || metaKey || altKey || target.matches("input") || (target.matches("select") && key.length > 1);
}
