// Mouse, touch and keyboard input for the map.

const CLICK_TOLERANCE = 4; // the maximum pointer movement of a click, in pixels
const KEY_PAN_DISTANCE = 120;
const DIRECTION_BY_KEY = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

export function attachGestureHandlers(canvas, map) {
  const positionByPointer = new Map(); // the last position of each pressed pointer
  let dragDistance = 0;

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    dragDistance = positionByPointer.size ? Infinity : 0;
    positionByPointer.set(event.pointerId, [event.offsetX, event.offsetY]);
  });
  canvas.addEventListener("pointermove", ({ pointerId, offsetX: x, offsetY: y }) => {
    if (!positionByPointer.has(pointerId)) return map.handleHover(x, y);
    const [lastX, lastY] = positionByPointer.get(pointerId);
    positionByPointer.set(pointerId, [x, y]);
    dragDistance += Math.hypot(x - lastX, y - lastY);
    const [, pinchAnchor] = [...positionByPointer].find(([id]) => id !== pointerId) ?? [];
    if (pinchAnchor) {
      const pinchScale =
        Math.hypot(x - pinchAnchor[0], y - pinchAnchor[1]) / Math.hypot(lastX - pinchAnchor[0], lastY - pinchAnchor[1]);
      if (pinchScale && Number.isFinite(pinchScale))
        map.moveCamera((camera) => camera.zoomAt(pinchScale, ...pinchAnchor));
    } else if (dragDistance > CLICK_TOLERANCE) {
      map.moveCamera((camera) => camera.pan(x - lastX, y - lastY));
    }
  });
  canvas.addEventListener("pointerup", (event) => {
    if (positionByPointer.delete(event.pointerId) && dragDistance <= CLICK_TOLERANCE)
      map.handleClick(event.offsetX, event.offsetY);
  });
  canvas.addEventListener("pointercancel", (event) => positionByPointer.delete(event.pointerId));
  canvas.addEventListener("pointerleave", () => map.handleHover());
  canvas.addEventListener("dblclick", (event) =>
    map.moveCamera((camera) => camera.zoomAt(2.5, event.offsetX, event.offsetY)),
  );

  const onWheel = (event) => {
    event.preventDefault();
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY))
      return map.moveCamera((camera) => camera.pan(-event.deltaX, 0));
    const notches = event.deltaY * (event.deltaMode ? 0.3 : event.ctrlKey ? 0.04 : 0.01); // ctrlKey: a trackpad's pinch
    map.moveCamera((camera) => camera.zoomAt(1.3 ** -notches, event.offsetX, event.offsetY));
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });

  document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
    if (target.matches("input") || ctrlKey || metaKey || altKey) return;
    if (key in DIRECTION_BY_KEY)
      map.moveCamera((camera) => camera.pan(...DIRECTION_BY_KEY[key].map((sign) => sign * KEY_PAN_DISTANCE)));
    if (key === "+" || key === "=") map.zoomBy(2);
    if (key === "-") map.zoomBy(0.5);
    if (key === "0") map.zoomBy(0);
  });
}
