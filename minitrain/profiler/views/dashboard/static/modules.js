// The Modules tab: the module tree as an icicle that drills down, and its figures as a table.

import { chart, literal, theme } from "./chart.js";
import {
  bytes,
  card,
  category,
  fill,
  h,
  hint,
  link,
  message,
  picker,
  sizeColumn,
  table,
} from "./dom.js";
import { colour, moduleName, size } from "./format.js";
import { groupBy } from "./trace.js";

const LEVELS = 5;
const FIGURES = [
  { field: "at_peak_bytes", title: "At the peak", help: "Live at the step's peak" },
  { field: "parameters_bytes", title: "Parameters", category: "parameters" },
  { field: "gradients_bytes", title: "Gradients", category: "gradients", help: "The most at once" },
  { field: "optimizer_state_bytes", title: "Optimizer state", category: "optimizer_state" },
  {
    field: "kept_bytes",
    title: "Activations kept",
    category: "activations",
    help: "The most that forward had left for backward at once",
  },
];
// Rises do not add up from children to parents, so the icicle cannot show them.
const RISES = [
  {
    field: "forward_peak_bytes",
    title: "Forward peak",
    help: "The rise over what was live when its forward began",
  },
  {
    field: "backward_peak_bytes",
    title: "Backward peak",
    help: "The rise over what was live when its backward began",
  },
];

const parentOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf(".")));
const lineage = (name) => (name ? [...lineage(parentOf(name)), name] : [""]);
// A number alone says little, so it keeps its parent: h.0
const shortName = (name) => moduleName(name.match(/([^.]*\.(?=\d+$))?[^.]*$/)[0]);

export function modulesView({ trace }, settings) {
  if (!trace.modules.length) {
    return {
      node: message("This trace names no module. Give the profiler the model that is called."),
    };
  }
  let root = trace.modules.some(({ name }) => name === settings.root) ? settings.root : "";
  let figure = settings.figure ?? FIGURES[0];
  const live = trace.liveAt(trace.peak_moment).filter((block) => block.module != null);
  const groups = groupBy(live, (block) => lineage(block.module));
  const largest = (sizes) => [...sizes].reduce((a, b) => (b[1] > a[1] ? b : a))[0];
  const mostly = new Map(groups.map((group) => [group.name, largest(group.categories)]));
  const outside = trace.peak_bytes - (groups.find((group) => group.name === "")?.bytes ?? 0);

  const plot = chart("Module tree", {
    icicleclick({ points: [{ customdata: name }] }) {
      open(name === root ? parentOf(root) : name);
      return false; // plotly would zoom by itself, and leave the table behind
    },
  });
  const sizeBy = picker("Size by", (field) => {
    figure = settings.figure = FIGURES.find((own) => own.field === field);
    settings.sortBy = null; // so the table follows it too
    draw();
  });
  const choices = FIGURES.map(({ field, title }) => [field, title]);
  sizeBy.set(choices, figure.field);
  const path = h("nav", { class: "path", "aria-label": "Module path" });
  const legend = h("ul", { class: "legend" });
  const caption = hint();
  const columns = [
    {
      title: "Module",
      kind: "code",
      value: (row) => row.name,
      cell: (row) => link(moduleName(row.name), () => open(row.name)),
    },
    ...[...FIGURES, ...RISES].map(({ field, title, help }) =>
      sizeColumn(title, field, {
        help,
        cell: (row) => (row[field] == null ? null : bytes(row[field])),
      }),
    ),
  ];
  const rows = table("Modules", columns, { settings });

  function open(name) {
    root = settings.root = name;
    draw();
  }

  function draw() {
    const inside = trace.modules.filter(({ name }) => !root || `${name}.`.startsWith(`${root}.`));
    const nodes = tree(inside, root, figure.field);
    const kinds = nodes.map(({ name }) => figure.category ?? mostly.get(name));
    const crumb = (name) =>
      name === root ? h("strong", {}, shortName(name)) : link(shortName(name), () => open(name));
    fill(path, lineage(root).map(crumb));
    fill(
      legend,
      [...new Set(kinds)].map((name) => h("li", {}, category(name))),
    );
    fill(
      caption,
      nodes.length
        ? "Click a module to open it, and the leftmost to go back. "
        : `${figure.title}: nothing in this module. `,
      !figure.category && [
        "Each has the colour of its largest category. ",
        outside > 0 && [bytes(outside), " of the peak belongs to no module."],
      ],
    );
    rows.set(
      inside.sort((a, b) => b[figure.field] - a[figure.field] || a.name.length - b.name.length),
    );
    plot.node.hidden = !nodes.length;
    return (
      nodes.length &&
      plot.draw([icicle(nodes, kinds, root)], {
        height: 480,
        margin: { l: 0, r: 0, t: 0, b: 0 },
        uniformtext: { minsize: 10, mode: "hide" },
      })
    );
  }

  const note = hint(
    "Each figure includes the module's children. A dash means that the module did not run in that ",
    "pass, or that its gradients are part of one buffer with its siblings', as under FSDP.",
  );
  const node = h(
    "div",
    {},
    card(`Modules in ${trace.name}`, sizeBy.node, path, plot.node, legend, caption),
    card("Figures by module", null, note, rows.node),
  );
  return { node, draw };
}

/** The top levels under `root`, each with the `extent` that it is drawn at. */
function tree(modules, root, field) {
  const top = lineage(root).length;
  const nodes = modules
    .map((row) => ({ name: row.name, bytes: row[field], depth: lineage(row.name).length - top }))
    .filter((node) => node.bytes > 0 && node.depth < LEVELS)
    .sort((a, b) => b.depth - a.depth);
  // Children that are largest at different moments may add up to more than their parent.
  const children = new Map();
  for (const node of nodes) {
    node.extent = Math.max(node.bytes, children.get(node.name) ?? 0);
    children.set(parentOf(node.name), (children.get(parentOf(node.name)) ?? 0) + node.extent);
  }
  return nodes;
}

/** Paler at each level, so that the levels stand apart. */
function tint(hex, depth) {
  const channels = hex.match(/\w\w/g).map((pair) => parseInt(pair, 16));
  return `rgb(${channels.map((value) => Math.round(value + (255 - value) * 0.11 * depth))})`;
}

function icicle(nodes, kinds, root) {
  const id = (name) => `/${name}`; // plotly takes an empty id, which the model has, for none
  return {
    type: "icicle",
    ids: nodes.map(({ name }) => id(name)),
    parents: nodes.map(({ name }) => (name === root ? "" : id(parentOf(name)))),
    customdata: nodes.map(({ name }) => name),
    values: nodes.map(({ extent }) => extent),
    branchvalues: "total",
    labels: nodes.map(
      ({ name, bytes }) => `\u2002<b>${literal(shortName(name))}</b>  ${size(bytes)}`,
    ),
    hovertext: nodes.map(({ name, bytes }) => `${literal(moduleName(name))}<br>${size(bytes)}`),
    hoverinfo: "text",
    textinfo: "label",
    textposition: "middle left",
    textfont: { color: "#14171c", size: 12 },
    marker: {
      colors: nodes.map(({ depth }, i) => tint(colour(kinds[i]), depth)),
      line: { color: theme("card"), width: 1.5 },
    },
    leaf: { opacity: 1 },
    pathbar: { visible: false },
  };
}
