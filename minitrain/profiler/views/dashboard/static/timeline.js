// The Timeline tab: one traced step, allocation by allocation.

import { axis, limitMarks, literal, sizeAxis, theme, topFor, zoomable } from "./chart.js";
import { bytes, card, category, fill, h, hint } from "./dom.js";
import { colour, moduleName, number, opName, shapeName, size } from "./format.js";
import { tensorList } from "./tensors.js";
import { thin } from "./trace.js";

const BUCKETS = 700; // two points each: about one for a pixel
const LETTER_PIXELS = 7;

export function timelineView({ trace, overview }, settings) {
  const replay = trace.replay();
  const last = trace.moments - 1;
  let moment = trace.peak_moment;
  const plot = zoomable("Timeline", { click: ({ points }) => pick(points[0].customdata) }, draw);
  const live = tensorList("Live tensors", settings);
  const heading = h("span");
  const legend = h("ul", { class: "legend", "aria-label": "Categories" });
  const slider = h("input", {
    type: "range",
    "aria-label": "Moment",
    max: 1,
    step: "any", // it runs along the chart, where moments differ in width
    oninput: () => pick(replay.edges.findLastIndex((x, at) => x <= slider.value && at <= last)),
    onkeydown(event) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      pick(Math.max(0, Math.min(last, moment + step)));
    },
  });
  const toPeak = h("button", { onclick: goToPeak }, "Go to the peak");

  function peakInView() {
    const [[from, to], x] = [plot.range ?? [0, 1], replay.centres[trace.peak_moment]];
    return from <= x && x <= to;
  }

  function goToPeak() {
    if (!peakInView()) plot.zoom(null);
    pick(trace.peak_moment);
  }

  function list() {
    const where = moment === trace.peak_moment ? "the peak" : `moment ${number(moment)}`;
    fill(
      heading,
      `Live at ${where}: `,
      bytes(replay.total[moment]),
      `, in ${place(trace, moment)}`,
    );
    fill(
      legend,
      replay.categories.map(([name, curve]) => h("li", {}, category(name), bytes(curve[moment]))),
    );
    slider.value = replay.centres[moment];
    live.set(trace.liveAt(moment));
  }

  function pick(chosen) {
    moment = chosen;
    list();
    draw();
  }

  function draw() {
    toPeak.disabled = moment === trace.peak_moment && peakInView();
    // A step above the limit is from before a resume set it.
    const limit = trace.peak_bytes <= overview.limit_bytes ? overview.limit_bytes : null;
    const view = [plot.range, plot.node.clientWidth, limit];
    return plot.draw(...figure(trace, replay, moment, ...view));
  }

  list();
  const help = hint(
    "Hover for the module and op, click to list what was live, and drag to zoom. ",
    trace.spans.some(([, , kind]) => kind === "recompute") &&
      "The dark strip marks recomputation.",
  );
  const title = `Memory through ${trace.name}${trace.stopped_early ? ", until it stopped" : ""}`;
  const node = h(
    "div",
    {},
    card(
      title,
      [plot.reset, h("label", { class: "picker" }, h("span", {}, "Moment"), slider), toPeak],
      plot.node,
      legend,
      help,
    ),
    card(heading, live.controls, live.node),
  );
  return { node, draw };
}

function place(trace, moment) {
  const [phase, span] = [trace.phaseAt(moment), trace.spanAt(moment)];
  if (!span) return phase;
  return `${phase}${span[2] === "recompute" ? ", recomputing" : " of"} ${moduleName(span[1])}`;
}

function describe(trace, { total, events }, moment) {
  const block = events[moment];
  const lines = [`${size(total[moment])} in ${place(trace, moment)}`];
  if (block) {
    const verb = block.start === moment ? "allocates" : "frees";
    const recomputed = block.recomputed ? " (recomputed)" : "";
    lines.push(
      `${verb} ${size(block.bytes)} of ${block.category}${recomputed} ${shapeName(block) ?? ""}`,
      verb === "frees" && block.op && "which was allocated by",
      block.module != null && `module: ${moduleName(block.module)}`,
      block.op && `op: ${opName(block.op)}`,
      block.source && `line: ${block.source}`,
    );
  }
  const [first, ...rest] = lines.filter(Boolean).map(literal);
  return [`<b>${first}</b>`, ...rest].join("<br>");
}

function figure(trace, replay, moment, zoom, pixels, limit) {
  const [from, to] = zoom ?? [0, 1];
  const { centres, edges } = replay;
  // Thinned again at each zoom, so that every allocation can be reached.
  const moments = thin(replay, from, to, BUCKETS);
  const x = moments.map((at) => centres[at]);
  const top = topFor(trace.peak_bytes, limit);
  const [yaxis, scale] = sizeAxis(top);
  const ceiling = limitMarks(limit, top, scale);
  const ink = theme("text");
  const shape = "hvh"; // a size holds from one allocation to the next
  const areas = replay.categories.map(([name, curve]) => ({
    name: literal(name),
    x,
    y: moments.map((at) => curve[at] / scale),
    stackgroup: "all",
    fillcolor: colour(name),
    mode: "lines",
    line: { width: 0, shape },
    hoverinfo: "skip",
  }));
  const outline = {
    name: "total",
    x,
    y: moments.map((at) => replay.total[at] / scale),
    customdata: moments,
    text: moments.map((at) => describe(trace, replay, at)),
    hovertemplate: "%{text}<extra></extra>",
    mode: "lines",
    line: { width: 0, shape },
  };
  const stretches = trace.spans.flatMap(([start, , kind], i) =>
    kind === "recompute" ? [edges[start], edges[trace.spans[i + 1]?.[0]] ?? 1, null] : [],
  );
  const recomputation = {
    name: "recomputation",
    x: stretches,
    y: stretches.map((at) => (at == null ? null : 0)),
    mode: "lines",
    line: { color: "#1b1f27", width: 14 },
    hoverinfo: "skip",
  };
  const phases = phaseMarks(trace, edges, from, to, pixels);
  const cursor = upright(centres[moment], { color: ink, width: 1, dash: "dot" });
  const peak = {
    x: centres[trace.peak_moment],
    y: trace.peak_bytes / scale,
    text: `<b>peak ${size(trace.peak_bytes)}</b>`,
    font: { color: ink },
    bgcolor: theme("card"),
    arrowcolor: ink,
    arrowhead: 2,
    arrowwidth: 1.2,
    ax: centres[trace.peak_moment] > (from + to) / 2 ? -70 : 70,
    ay: -16,
  };
  const layout = {
    height: 400,
    margin: { l: 64, r: 12, t: 26, b: 26 },
    hovermode: "x",
    hoverdistance: -1,
    xaxis: axis({
      range: [from, to],
      title: {
        text: "allocations and frees in order, the larger ones wider",
        font: { size: 12 },
        standoff: 6,
      },
      showticklabels: false,
      showgrid: false,
    }),
    yaxis,
    shapes: [...phases.shapes, ...ceiling.shapes, cursor],
    annotations: [...phases.labels, ...ceiling.labels, peak],
  };
  return [[...areas, recomputation, outline], layout];
}

/** A tab above each phase in view, named if the name fits. */
function phaseMarks(trace, edges, from, to, pixels) {
  const [shapes, labels] = [[], []];
  trace.phases.forEach(([start, name], i) => {
    const x0 = Math.max(from, edges[start]);
    const x1 = Math.min(to, edges[trace.phases[i + 1]?.[0]] ?? 1);
    const width = ((x1 - x0) / (to - from)) * pixels;
    if (width < 3) return;
    shapes.push(
      {
        type: "rect",
        yref: "paper",
        x0,
        x1,
        y0: 1,
        y1: 1.07,
        fillcolor: theme("band"),
        line: { color: theme("card"), width: 2 },
      },
      { ...upright(x0, { color: theme("line"), width: 1 }), layer: "below" },
    );
    if (width < name.length * LETTER_PIXELS) return;
    const font = { color: theme("text") };
    labels.push({
      x: (x0 + x1) / 2,
      y: 1.035,
      yref: "paper",
      yanchor: "middle",
      text: literal(name),
      showarrow: false,
      font,
    });
  });
  return { shapes, labels };
}

function upright(x, line) {
  return { type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1, line };
}
