// The Tensors tab, and the list of tensors that the Timeline shares with it.

import { badge, bytes, card, category, fill, h, hint, picker, sizeColumn, table } from "./dom.js";
import {
  colour,
  COLOURS,
  count,
  moduleName,
  number,
  opName,
  shapeName,
  share,
  size,
  sum,
} from "./format.js";
import { groupBy } from "./trace.js";

const GROUPS = {
  "source line": (block) => block.source ?? "(no line)",
  module: (block) => moduleName(block.module),
  op: (block) => opName(block.op) ?? "(no op)",
  dtype: (block) => block.dtype ?? "(no dtype)",
  category: (block) => block.category,
};
const NO_MATCH = "No tensor matches the search.";

export function tensorsView({ trace }, settings) {
  const list = tensorList("Tensors", settings);
  list.set(trace.liveAt(trace.peak_moment));
  const title = [
    `Live at the peak of ${trace.name}: `,
    bytes(trace.peak_bytes),
    `, in ${trace.phase}`,
  ];
  return { node: card(title, list.controls, list.node) };
}

/** With `sparse`, a list of blocks, the columns that none of them fills are left out. */
export function tensorTable(label, { sparse, ...options }) {
  const kind = (block) => [
    block.category && category(block.category),
    block.recomputed && badge("recomputed"),
  ];
  // A failure that was not traced has tensors of no known category, whose module is unknown too.
  const module = (block) => (block.category ? GROUPS.module(block) : block.module);
  const columns = [
    sizeColumn("Size", "bytes"),
    { title: "Category", value: (block) => block.category, cell: kind },
    { title: "Tensor", value: shapeName, kind: "code tight" },
    { title: "Module", value: (block) => block.module, cell: module, kind: "code" },
    { title: "Op", value: (block) => opName(block.op), kind: "code short" },
    { title: "Source line", value: (block) => block.source, kind: "code" },
  ];
  const filled = (column) => !sparse || sparse.some((block) => column.value(block) != null);
  return table(label, columns.filter(filled), options);
}

function groupTable(label, by, options) {
  const name = (row) => (by === "category" ? category(row.name) : row.name);
  return table(
    label,
    [
      {
        title: by[0].toUpperCase() + by.slice(1),
        value: (row) => row.name,
        cell: name,
        kind: "code",
      },
      {
        title: "Tensors",
        value: (row) => row.count,
        cell: (row) => number(row.count),
        kind: "number",
      },
      sizeColumn("Size", "bytes"),
      { title: "Share", kind: "number", cell: (row) => share(row.bytes, row.total) },
      { title: "By category", kind: "wide", cell: stackedBar },
    ],
    options,
  );
}

function stackedBar({ categories, largest }) {
  const order = [...COLOURS.keys()];
  const parts = [...categories].sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));
  const part = ([name, own]) =>
    h("i", {
      title: `${name}: ${size(own)}`,
      style: `width: ${(100 * own) / largest}%; background: ${colour(name)}`,
    });
  return h("div", { class: "bar" }, parts.map(part));
}

function matches(block, terms) {
  const shape = shapeName(block)?.replaceAll(" ", "");
  const asInTerminal = shape?.replace(/(f)loat|(u)int|(i)nt/, "$1$2$3"); // bf16[8,64]
  const groups = Object.values(GROUPS).map((label) => label(block));
  const text = [...groups, block.op, shape, asInTerminal, block.recomputed && "recomputed"]
    .filter(Boolean)
    .join(" ")
    .toLowerCase();
  return terms.every((term) => term.test(text));
}

/** A pattern for each word. A shape is one, and so is the terminal's `h.*.mlp` or `h.{1,3} (2)`. */
function termsOf(text) {
  const words = text.toLowerCase().replace(/,\s+/g, ",").match(/\S+/g) ?? [];
  const escaped = (word) => word.replace(/[^\w*]/g, "\\$&");
  const pattern = (part, index) =>
    index % 2
      ? `(${part.replace(",...", "").replaceAll(",", "|")})\\b`
      : escaped(part).replace(/\*+/g, "[^. ]*");
  return words
    .filter((word) => !/^\(\d+\)$/.test(word))
    .map((word) => new RegExp(word.split(/\{([\d,]+(?:\.{3})?)\}/).map(pattern).join("")));
}

/** Blocks that can be searched and grouped. Its controls go in the head of a card. */
export function tensorList(label, settings) {
  let blocks = [];
  let rows;
  const node = h("div");
  const search = h("input", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search module, op, line, dtype…",
    value: settings.search,
    oninput() {
      settings.search = search.value;
      set(blocks);
    },
  });
  const options = [[null, "nothing"], ...Object.keys(GROUPS).map((name) => [name, name])];
  const grouping = picker("Group by", regroup);

  function regroup(by) {
    settings.by = by;
    grouping.set(options, by);
    const shared = { empty: NO_MATCH, settings };
    rows = by ? groupTable(label, by, shared) : tensorTable(label, shared);
    set(blocks);
  }

  function set(next) {
    blocks = next;
    const { by } = settings;
    const terms = termsOf(search.value);
    const found = terms.length ? blocks.filter((block) => matches(block, terms)) : blocks;
    const total = sum(found);
    const groups = by && groupBy(found, GROUPS[by]);
    const tally = hint(
      terms.length > 0 && `${number(found.length)} of `,
      `${count(blocks.length, "tensor")}, `,
      bytes(total),
      terms.length > 0 && ` (${share(total, sum(blocks))})`,
    );
    const key =
      by &&
      by !== "category" &&
      h(
        "ul",
        { class: "legend" },
        groupBy(found, GROUPS.category).map(({ name }) => h("li", {}, category(name))),
      );
    rows.set(by ? groups.map((group) => ({ ...group, total, largest: groups[0].bytes })) : found);
    fill(node, h("div", { class: "tally" }, tally, key), rows.node);
  }

  regroup(settings.by ?? null);
  return { node, set, controls: h("div", { class: "together" }, search, grouping.node) };
}
