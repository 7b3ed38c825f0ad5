// Tooltips for hover and tap. A mark's text is its `aria-label`, which Vega sets from `description`.
const tooltip = document.getElementById("tooltip");
const SEARCH_RADII = [0, 6, 12, 20]; // pixels around the pointer
const MAX_TOOLTIP_LINES = 8;
const [POINTER_OFFSET, SCREEN_MARGIN] = [14, 8];
let hoveredMark = null;

function findMarksAtRadius(x, y, radius) {
  const angles = radius ? [...Array(8).keys()].map((index) => (index * Math.PI) / 4) : [0];
  const elements = angles.flatMap((angle) =>
    document.elementsFromPoint(x + radius * Math.cos(angle), y + radius * Math.sin(angle)));
  return [...new Set(elements)].filter((element) => element.matches(".chart .role-mark > [aria-label]"));
}

function measureDistance(mark, x, y) {
  const box = mark.getBoundingClientRect();
  return Math.hypot(box.x + box.width / 2 - x, box.y + box.height / 2 - y);
}

// Return the marks to describe, nearest first: all overlapping visible markers, or else one tile,
// bar or invisible point of a line.
function findMarks(x, y) {
  for (const radius of SEARCH_RADII) {
    const marks = findMarksAtRadius(x, y, radius);
    marks.sort((a, b) => measureDistance(a, x, y) - measureDistance(b, x, y));
    const markers = marks.filter((mark) => mark.matches(".mark-symbol > :not([opacity='0'])"));
    if (marks.length) return markers.length ? markers : marks.slice(0, 1);
  }
  return [];
}

function hideTooltip() {
  tooltip.hidden = true;
  hoveredMark?.classList.remove("hovered");
}

function updateTooltip({ target, clientX: x, clientY: y }) {
  hideTooltip();
  if (!target.closest?.(".chart") || target.closest(".role-legend")) return;
  const marks = findMarks(x, y);
  if (!marks.length) return;
  [hoveredMark] = marks;
  hoveredMark.classList.add("hovered");
  const lines = marks.slice(0, MAX_TOOLTIP_LINES).map((mark) => mark.getAttribute("aria-label"));
  if (marks.length > lines.length) lines.push(`and ${marks.length - lines.length} more`);
  tooltip.replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("div"), { textContent })));
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = y + POINTER_OFFSET + height + SCREEN_MARGIN <= clientHeight;
  const left = Math.min(x + POINTER_OFFSET, clientWidth - width - SCREEN_MARGIN);
  const top = fitsBelow ? y + POINTER_OFFSET : y - POINTER_OFFSET - height;
  tooltip.style.left = `${Math.max(left, SCREEN_MARGIN)}px`;
  tooltip.style.top = `${Math.max(top, SCREEN_MARGIN)}px`;
}

// A tap fires no `pointermove`, and a swipe ends with `pointercancel`, not `pointerup`.
document.addEventListener("pointermove", (event) => event.pointerType === "touch" || updateTooltip(event));
document.addEventListener("pointerup", updateTooltip);
document.documentElement.addEventListener("mouseleave", hideTooltip);
addEventListener("scroll", hideTooltip);
