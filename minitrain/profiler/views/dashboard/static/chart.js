// What the charts share: plotly, dressed in the page's theme.

import { h } from "./dom.js";
import { size, unitFor } from "./format.js";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };
const ENTITIES = { "&": "&amp;", "<": "&lt;", ">": "&gt;" };

/** Plotly reads every label as markup. */
export const literal = (text) => String(text).replace(/[&<>]/g, (sign) => ENTITIES[sign]);

export const theme = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export function axis(settings) {
  const line = theme("line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, ...settings };
}

/** An axis for sizes up to `top`, and the scale by which to divide them. */
export function sizeAxis(top, settings) {
  const { name, scale } = unitFor(top);
  const range = [0, (1.12 * top) / scale || 1];
  return [axis({ range, fixedrange: true, ticksuffix: ` ${name} `, ...settings }), scale];
}

/** `events` are plotly's, without their prefix. */
export function chart(label, events = {}) {
  const node = h("div", { class: "chart", role: "figure", "aria-label": label });
  let drawn = false;
  async function draw(traces, layout) {
    const font = { family: getComputedStyle(document.body).fontFamily, size: 12 };
    const themed = {
      width: node.clientWidth,
      font: { ...font, color: theme("muted") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      hoverlabel: {
        align: "left",
        bgcolor: theme("card"),
        bordercolor: theme("muted"),
        font: { ...font, color: theme("text") },
      },
      showlegend: false,
      ...layout,
    };
    node.style.height = `${layout.height}px`;
    await Plotly.react(node, traces, themed, CONFIG);
    if (!drawn) Object.entries(events).forEach(([name, act]) => node.on(`plotly_${name}`, act));
    drawn = true;
  }
  return { node, draw };
}

/** A chart that a drag zooms along x. `range` is null while all of it shows. */
export function zoomable(label, events, redraw, range = null) {
  function zoom(range) {
    view.range = range;
    view.reset.hidden = !range;
    redraw();
  }
  const view = chart(label, {
    ...events,
    doubleclick: () => zoom(null),
    relayout(change) {
      const range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (range[0] != null && range[1] != null) zoom(range);
    },
  });
  const reset = h("button", { onclick: () => zoom(null) }, "Reset zoom");
  reset.hidden = !range;
  return Object.assign(view, { range, reset, zoom });
}

/** The top of an axis for sizes up to `highest`. A distant limit would flatten them. */
export const topFor = (highest, limit) =>
  limit && limit < 4 * highest ? Math.max(highest, limit) : highest;

/** The limit as a line or, if it lies above `top`, as a note. */
export function limitMarks(limit, top, scale) {
  if (!limit || !top) return { shapes: [], labels: [] };
  const [y, color, text] = [limit / scale, theme("bad"), `limit ${size(limit)}`];
  const label = { xref: "paper", x: 0, xanchor: "left", showarrow: false, font: { color } };
  if (limit > top) {
    const above = { yref: "paper", y: 1, yanchor: "top", text: `↑ ${text}, far above` };
    return { shapes: [], labels: [{ ...label, ...above }] };
  }
  const line = { color, dash: "dash", width: 1.5 };
  return {
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line }],
    labels: [{ ...label, y, yanchor: "bottom", text }],
  };
}
