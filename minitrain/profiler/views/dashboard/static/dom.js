// The page's building blocks. Names reach the document as text nodes only, never as markup.

import { colour, count, NOT_MEASURED, number, share, size } from "./format.js";

const PAGE_ROWS = 50;
const shown = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...shown(children));
  return element;
}

/** If a button inside had the focus, its successor gets it, so that a keyboard keeps its place. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  element.replaceChildren(...shown(children));
  if (!focused) return;
  const same = (button) => button.textContent === focused.textContent;
  [...element.querySelectorAll("button")].find(same)?.focus({ preventScroll: true });
}

/** Fills only if that changes something, so that a selection or the focus outlasts a poll. */
export function refill(element, ...children) {
  const fresh = h(element.localName, {}, children);
  if (!fresh.isEqualNode(element)) fill(element, ...fresh.childNodes);
}

export const hint = (...text) => h("p", { class: "hint" }, text);
export const badge = (text, kind = "") => h("span", { class: `badge ${kind}` }, text);
export const message = (...text) => h("div", { class: "card message", role: "status" }, text);
export const link = (text, onclick) => h("button", { class: "link", onclick }, text);
export const code = (text) => h("code", {}, text);
export function whyNoTrace({ status, traceable }) {
  if (!traceable) return "No step can be traced, since this run's allocator reports no events.";
  return status === "running"
    ? [
        "No step has been traced yet. The first trace will show here, unless ",
        code("profiler.trace"),
        " is empty.",
      ]
    : [
        "No step of this run was traced. Train again with ",
        code("profiler.trace=auto"),
        ", or with a list of steps such as ",
        code("profiler.trace=[2]"),
        ".",
      ];
}

export function warnings(texts) {
  const lines = shown(texts).map((text) => h("p", {}, text));
  return lines.length > 0 && h("section", { class: "card warning" }, lines);
}

export function card(title, controls, ...children) {
  const head = h("div", { class: "head" }, h("h2", {}, title), controls);
  return h("section", { class: "card" }, head, children);
}

/** A size, with its exact bytes in the tooltip. */
export function bytes(value, format = size) {
  if (value == null) return h("span", { class: "unmeasured" }, NOT_MEASURED);
  return h("data", { value, title: `${number(value)} bytes` }, format(value));
}

export function tile(label, value, detail) {
  const parts = [h("dt", {}, label), h("dd", {}, value), h("dd", { class: "hint" }, detail)];
  return h("dl", { class: "card tile", "aria-label": label }, parts);
}

export function category(name) {
  const swatch = h("i", { class: "swatch", style: `background: ${colour(name)}` });
  return h("span", { class: "category" }, swatch, name);
}

export function bar(part, whole, background = "var(--bar)") {
  const width = whole ? (100 * part) / whole : 0;
  return h(
    "div",
    { class: "bar" },
    h("i", { style: `width: ${width}%; background: ${background}` }),
  );
}

/** A labelled select. `set` takes [value, text] pairs, and leaves an unchanged list open. */
export function picker(label, onchange) {
  let options = [];
  const select = h("select", {
    "aria-label": label,
    onchange: () => onchange(options[select.selectedIndex][0]),
  });
  const node = h("label", { class: "picker" }, h("span", {}, label), select);
  function set(next, chosen) {
    if (JSON.stringify(next) !== JSON.stringify(options)) {
      options = next;
      fill(
        select,
        options.map(([value, text]) => h("option", { value: value ?? "" }, text)),
      );
    }
    const index = Math.max(
      0,
      options.findIndex(([value]) => value === chosen),
    );
    if (select.selectedIndex !== index) select.selectedIndex = index;
    select.title = options[index]?.[1] ?? "";
    node.hidden = !options.length;
  }
  set([]);
  return { node, set };
}

/**
 * A sortable table that keeps its order and length when it is given new rows.
 * A column is { title, value(row), cell(row), kind, help }; one with no `value` does not sort.
 * Tables that share their `settings` share their order, if they have that column.
 */
export function table(label, columns, options = {}) {
  const { empty = "Nothing to show.", settings = {} } = options;
  let { limit = PAGE_ROWS } = options;
  let rows = [];
  const body = h("tbody");
  const foot = h("p", { class: "hint more" });
  const headers = columns.map((column) => {
    const title = column.value
      ? h("button", { onclick: () => sortBy(column) }, column.title)
      : column.title;
    return h("th", { scope: "col", class: column.kind, title: column.help }, title);
  });
  const grid = h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, headers)), body);

  function sortBy({ title, kind }) {
    settings.descending = settings.sortBy === title ? !settings.descending : kind === "number";
    settings.sortBy = title;
    set(rows);
  }

  function set(next) {
    rows = next;
    const { descending } = settings;
    const by = columns.findIndex(({ title }) => title === settings.sortBy);
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[by]?.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const sorted = by < 0 ? rows : [...rows].sort(comparison(columns[by], descending));
    const cell = (row, column) =>
      h("td", { class: column.kind }, breakable((column.cell ?? column.value)(row) ?? "–"));
    fill(
      body,
      sorted.slice(0, limit).map((row) =>
        h(
          "tr",
          {},
          columns.map((c) => cell(row, c)),
        ),
      ),
    );
    const more = link("Show more", () => {
      limit += 4 * PAGE_ROWS;
      set(rows);
    });
    fill(foot, rows.length > limit && [`${number(limit)} of ${count(rows.length, "row")}. `, more]);
    if (!rows.length) fill(foot, empty);
    grid.hidden = !rows.length;
    return node;
  }

  const node = h("div", { class: "table" }, grid, foot);
  return { node, set };
}

/** A long path breaks after a slash or a dot before it breaks inside a word. */
const breakable = (content) =>
  typeof content === "string"
    ? content.split(/(?<=[./])(?!py:)/).map((part) => [part, h("wbr")])
    : content;

const collator = new Intl.Collator("en", { numeric: true }); // h.2 comes before h.10

/** By name, since the order of writing changes as runs train. The chosen one may be deleted. */
export const runOptions = (runs, chosen) =>
  [...new Set([...runs, chosen])].sort(collator.compare).map((run) => [run, run]);

function comparison(column, descending) {
  return (first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return (typeof a === "number" ? a - b : collator.compare(a, b)) * (descending ? -1 : 1);
  };
}

export function sizeColumn(title, field, extra = {}) {
  const value = (row) => row[field];
  return { title, kind: "number", value, cell: (row) => bytes(value(row)), ...extra };
}

/** A table of sizes by category, largest first. */
export function breakdown(label) {
  const view = table(label, [
    { title: "Category", cell: (row) => category(row.name) },
    { title: "Size", kind: "number", cell: (row) => bytes(row.bytes) },
    { title: "Share", kind: "number", cell: (row) => share(row.bytes, row.total) },
    { title: "", kind: "wide", cell: (row) => bar(row.bytes, row.total, colour(row.name)) },
  ]);
  function set(sizes) {
    const total = Object.values(sizes).reduce((a, b) => a + b, 0);
    const rows = Object.entries(sizes).map(([name, bytes]) => ({ name, bytes, total }));
    return view.set(rows.filter((row) => row.bytes).sort((a, b) => b.bytes - a.bytes));
  }
  return { node: view.node, set };
}
