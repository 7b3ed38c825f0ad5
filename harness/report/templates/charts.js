// Each chart is rendered when it nears the viewport, so that a large report opens quickly.
const renderedWidths = new Map();
const [AXIS_WIDTH, LEGEND_SYMBOL_WIDTH, CHARACTER_WIDTH, MAX_LABEL_LENGTH] = [60, 36, 6.2, 26];
const PRINT_WIDTH = 860;

// The wheel alone and a swipe still scroll the page. A trackpad's pinch sets `ctrlKey`.
const ZOOM = {
  name: "zoom",
  bind: "scales",
  select: {
    type: "interval",
    zoom: "wheel![event.ctrlKey || event.metaKey]",
    translate: "[pointerdown[event.pointerType == 'mouse'], window:pointerup] > window:pointermove!",
  },
};

// Evaluating Vega is slow, so it is deferred until the first chart is needed.
function loadVega() {
  const textContent = document.getElementById("vega").textContent;
  document.head.append(Object.assign(document.createElement("script"), { textContent }));
}

// Lay out the Vega-Lite `spec` for `width`, and add the interactions that its `usermeta` requests.
function adaptSpec(spec, width) {
  const { panelCount, minWidth, axisWidth, isZoomable, pageLayers = [] } = spec.usermeta;
  spec.background = "transparent";
  spec.params.find((param) => param.name === "is_page").value = true;
  if (panelCount) {
    spec.columns = Math.max(Math.min(Math.floor(width / (minWidth + axisWidth)), panelCount), 1);
    spec.spec.width = Math.floor(width / spec.columns) - axisWidth;
  } else if (spec.layer) {
    Object.assign(spec, { width, autosize: { type: "fit-x", contains: "padding" } });
  }
  const layers = (spec.spec ?? spec).layer;
  layers.push(...pageLayers);
  if (isZoomable) layers.at(-1).params = [ZOOM];
  return spec;
}

function wrapLegends(spec, width) {
  for (const legend of spec.legends ?? []) {
    const scaleName = legend.fill ?? legend.stroke ?? legend.shape ?? legend.strokeDash;
    const labels = spec.scales.find((scale) => scale.name === scaleName)?.domain;
    const labelLength = Array.isArray(labels) ? Math.max(...labels.map((label) => `${label}`.length)) : 18;
    const titleWidth = legend.titleOrient === "left" ? CHARACTER_WIDTH * legend.title.length : 0;
    const entryWidth = LEGEND_SYMBOL_WIDTH + CHARACTER_WIDTH * Math.min(labelLength, MAX_LABEL_LENGTH);
    legend.columns = Math.max(Math.floor((width - AXIS_WIDTH - titleWidth) / entryWidth), 1);
  }
}

// Vega-Lite's legend selections isolate one entry. Here a click toggles the entry's visibility.
function makeLegendsClickable(spec) {
  if (!JSON.stringify([spec.data, spec.marks]).includes("indexof(hidden")) return;
  const opacity = { signal: "indexof(hidden, datum.value) < 0 ? 1 : 0.3" };
  for (const legend of spec.legends ?? []) {
    legend.encode ??= {};
    for (const name of ["labels", "symbols"]) {
      const update = { ...legend.encode[name]?.update, opacity, cursor: { value: "pointer" } };
      legend.encode[name] = { name: `legend_${name}`, interactive: true, update };
    }
  }
}

async function renderChart(chart, width = chart.clientWidth) {
  if (!width || renderedWidths.get(chart) === width) return;
  renderedWidths.set(chart, width);
  if (!window.vegaEmbed) loadVega();
  const spec = adaptSpec(JSON.parse(chart.nextElementSibling.textContent), width);
  function patch(compiled) {
    wrapLegends(compiled, width);
    makeLegendsClickable(compiled);
    return compiled;
  }
  chart.view?.finalize();
  chart.ariaBusy = true;
  chart.style.minHeight = `${chart.offsetHeight}px`; // prevents a layout shift while it is empty
  const { view } = await vegaEmbed(chart, spec, { actions: false, tooltip: false, renderer: "svg", patch });
  chart.style.minHeight = "";
  Object.assign(chart, { view, ariaBusy: false });
  view.addEventListener("click", (_, item) => {
    if (!item?.mark.name?.startsWith("legend_")) return;
    const hidden = new Set(view.signal("hidden"));
    if (!hidden.delete(item.datum.value)) hidden.add(item.datum.value);
    view.signal("hidden", [...hidden]).runAsync();
  });
}

const charts = [...document.querySelectorAll(".chart")];
const nearbyCharts = new Set();
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) nearbyCharts.add(target);
    else nearbyCharts.delete(target);
  }
  nearbyCharts.forEach((chart) => renderChart(chart));
}, { rootMargin: "500px" });
charts.forEach((chart) => observer.observe(chart));

let resizeTimer;
addEventListener("resize", () => {
  clearTimeout(resizeTimer);
  resizeTimer = setTimeout(() => nearbyCharts.forEach((chart) => renderChart(chart)), 150);
});

addEventListener("beforeprint", () => {
  for (const chart of charts) {
    if (!renderedWidths.has(chart) && !chart.closest("details:not([open])")) renderChart(chart, PRINT_WIDTH);
  }
});
