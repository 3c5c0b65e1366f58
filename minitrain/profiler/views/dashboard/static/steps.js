// The Overview's chart of memory over the steps.

import { axis, limitMarks, literal, sizeAxis, theme, topFor, zoomable } from "./chart.js";
import { card, fill, hint, picker } from "./dom.js";
import { size } from "./format.js";

// These are not categories, so they keep away from the categories' colours.
const LINES = {
  reserved_bytes: { name: "reserved by CUDA", color: "muted", dash: "dash" },
  peak_bytes: { name: "peak", color: "accent", width: 2 },
  end_bytes: { name: "end of step", color: "text" },
  process_bytes: { name: "process", color: "muted", width: 2 },
};

/** Of the points in `range`, and of those just outside, to which a line leads on. */
function highest(lines, range) {
  const [from, to] = range ?? [-Infinity, Infinity];
  const inView = ({ steps, bytes }) =>
    bytes.filter((_, i) => (steps[i + 1] ?? steps[i]) > from && (steps[i - 1] ?? steps[i]) < to);
  return Math.max(0, ...lines.filter(Boolean).flatMap(inView));
}

export function stepsCard(page, settings) {
  const { steps, failure, highest_step } = page.overview;
  // Another rank of the same run opens on the steps that were zoomed to.
  const kept = settings.run === page.run && settings.range ? settings : {};
  let mode = kept.mode ?? (steps.train.count ? (failure ?? highest_step)?.mode : null);
  const modes = picker("Steps", (chosen) => {
    mode = chosen;
    plot.zoom(null);
  });
  const plot = zoomable("Memory over the steps", { click: openTrace }, draw, kept.range);
  const caption = hint();

  function openTrace({ points }) {
    const point = points.find((own) => own.data.name === "traced step");
    if (point) page.choose({ tab: "Timeline", trace: point.customdata });
  }

  async function draw() {
    const { steps, traces, failure, rank, limit_bytes: limit } = page.overview;
    const recorded = Object.keys(steps).filter((name) => steps[name].count);
    const shown = recorded.includes(mode) ? mode : (recorded[0] ?? "train");
    const { lines, thinned } = steps[shown];
    const last = Math.max(...Object.values(lines).map((line) => line.steps.at(-1)));
    if (plot.range?.[0] > last + 1) return plot.zoom(null); // the run was begun again
    if (plot.range) mode ??= shown; // or training's first step would take over the zoom
    Object.assign(settings, { run: page.run, mode, range: plot.range });
    modes.set(recorded.length > 1 ? recorded.map((name) => [name, name]) : [], shown);
    plot.node.hidden = !Object.keys(lines).length;
    if (plot.node.hidden) return fill(caption, "No step has finished.");
    fill(
      caption,
      !lines.peak_bytes &&
        `Tensor memory was not measured${traces.length ? ", except in the traced steps" : ""}. `,
      thinned && "Each stretch of steps shows its lowest and highest, so no spike is lost. ",
      "Drag to zoom. ",
      traces.length > 0 && "Click a traced step to open its timeline.",
    );
    const traced = traces.filter((trace) => trace.mode === shown);
    const own = failure?.rank === rank && failure.live_bytes != null;
    // A test step that failed lies after the last train step.
    const step = failure?.mode === shown ? failure.step : shown === "train" ? last + 0.5 : null;
    const mark = own && step != null && { ...failure, at: step };
    await plot.draw(...figure(lines, traced, mark, limit, shown, plot.range));
  }

  return {
    node: card("Memory over the steps", [plot.reset, modes.node], plot.node, caption),
    draw,
  };
}

/** The process has a panel of its own: on a CPU it is often ten times the tensors. */
function figure(lines, traced, failure, limit, mode, range) {
  const marks = traced.map((trace) => ({ steps: [trace.step], bytes: [trace.peak_bytes] }));
  const failed = failure && { steps: [failure.at], bytes: [failure.live_bytes] };
  const tensors = [lines.peak_bytes, lines.reserved_bytes, ...marks, failed];
  const top = topFor(highest(tensors, range) || highest(tensors), limit);
  const title = (text) => ({ text, font: { size: 12 }, standoff: 8 });
  const [yaxis, scale] = sizeAxis(top, {
    domain: [0.38, 1],
    title: title("tensors"),
    visible: top > 0,
  });
  const [yaxis2, processScale] = sizeAxis(highest([lines.process_bytes], range), {
    domain: [0, top ? 0.28 : 1],
    title: title("process"),
    nticks: 4,
  });
  const traces = Object.entries(LINES)
    .filter(([field]) => lines[field])
    .map(([field, { name, color, dash, width = 1.5 }]) => {
      const { steps, bytes } = lines[field];
      const process = field === "process_bytes";
      return {
        name,
        showlegend: !process, // its axis names it
        x: steps,
        y: bytes.map((value) => value / (process ? processScale : scale)),
        yaxis: process ? "y2" : "y",
        text: bytes.map(size),
        hovertemplate: `${name}: %{text}<extra></extra>`,
        mode: steps.length > 1 ? "lines" : "markers",
        line: { color: theme(color), dash, width },
      };
    });
  traces.push({
    name: "traced step",
    x: traced.map((trace) => trace.step),
    y: traced.map((trace) => trace.peak_bytes / scale),
    customdata: traced.map((trace) => trace.key),
    text: traced.map((trace) => literal(trace.name)),
    hovertemplate: "%{text} was traced<extra></extra>",
    mode: "markers",
    marker: {
      symbol: "diamond",
      size: 10,
      color: theme("card"),
      line: { color: theme("text"), width: 1.5 },
    },
  });
  if (failure) {
    const name = `out of memory${failure.mode === mode ? "" : ` in test step ${failure.step}`}`;
    traces.push({
      name,
      x: [failure.at],
      y: [failure.live_bytes / scale],
      hovertemplate: `${name} with ${size(failure.live_bytes)} live<extra></extra>`,
      mode: "markers",
      marker: { symbol: "x", size: 11, color: theme("bad") },
    });
  }
  const all = traces.flatMap((trace) => trace.x);
  const [first, last] = [Math.min(...all), Math.max(...all)];
  const pad = Math.max(0.25, (last - first) / 100);
  const [from, to] = range ?? [first - pad, last + pad];
  const ceiling = limitMarks(limit, top, scale);
  const layout = {
    height: 380,
    margin: { l: 80, r: 12, t: 28, b: 40 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", uirevision: "kept" },
    hovermode: "x unified",
    hoversubplots: "axis",
    xaxis: axis({
      anchor: "y2",
      range: [from, to],
      title: title(mode === "test" ? "test step" : "step"),
      tickformat: ",d",
      dtick: to - from < 12 ? 1 : undefined,
      showgrid: false,
      spikecolor: theme("muted"),
      spikethickness: -2,
    }),
    yaxis,
    yaxis2,
    shapes: ceiling.shapes,
    annotations: ceiling.labels,
  };
  return [traces, layout];
}
