// The Compare tab: two runs, or two traced steps, largest change first.

import {
  bytes,
  card,
  category,
  fill,
  h,
  hint,
  message,
  picker,
  runOptions,
  sizeColumn,
  table,
  tile,
  warnings,
} from "./dom.js";
import { signed, traceOption } from "./format.js";

const GROUPS = { categories: "Category", modules: "Module", sources: "Source line" };
const OWN_BYTES = "Each module's own bytes at the peak, without its children.";

export function compareView(page, settings) {
  const { source, overview } = page;
  // Against the run before this one if there is one, or else against another rank or step.
  const others = page.runs.filter((run) => run !== page.run);
  const earlier = page.runs[page.runs.indexOf(page.run) + 1] ?? others.at(-1);
  const otherRank = overview.ranks.find((own) => own.rank !== overview.rank && !own.left)?.rank;
  const otherStep = overview.traces.find(({ key }) => key !== overview.highest_trace)?.key;
  const here = {
    run: page.run,
    rank: earlier ? null : overview.rank, // each run's highest, as in `minitrain diff`
    trace: earlier ? null : overview.highest_trace,
  };
  let there = { ...here, trace: otherStep ?? here.trace };
  if (otherRank != null) there = { ...here, rank: otherRank };
  if (earlier) there = { run: earlier, rank: null, trace: null };

  const sides = [side("Base", there, page, draw), side("New", here, page, draw)];
  const summary = h("div");
  const tables = Object.entries(GROUPS).map(([group, title]) => [
    group,
    title,
    changeTable(group, title, (settings[group] ??= {})),
  ]);
  const details = h(
    "div",
    {},
    tables.map(([group, title, own]) =>
      card(`By ${title.toLowerCase()}`, group === "modules" && hint(OWN_BYTES), own.node),
    ),
  );
  const node = h(
    "div",
    {},
    h(
      "div",
      { class: "columns" },
      sides.map((own) => own.node),
    ),
    summary,
    details,
  );
  let requests = 0;

  async function draw() {
    const request = ++requests;
    node.setAttribute("aria-busy", true);
    const changes = await Promise.all(sides.map((own) => own.settle()))
      .then(async ([base, next]) => {
        const found = await source.compare(base, next);
        const fresh = (found.new_findings ?? []).map((f) => `Only in the new run: ${f.message}`);
        return { ...found, notes: [...fresh, base.warning, next.warning, ...found.notes] };
      })
      .catch((error) => ({ error }));
    if (request !== requests) return;
    node.setAttribute("aria-busy", false);
    details.hidden = !changes.categories?.length;
    if (changes.error) return fill(summary, message(changes.error.message));
    fill(summary, tiles(changes.peak_bytes), warnings(changes.notes));
    for (const [group, , own] of tables) {
      const changed = changes[group].filter((row) => row.change);
      own.set(changed.map((row) => ({ ...row, largest: Math.abs(changed[0].change) })));
    }
  }

  return { node, draw, runs: () => sides.map((own) => own.run()) };
}

/** The pickers for one side. `settle` fills them, and gives what they have chosen. */
function side(title, choice, page, redraw) {
  const choose = (change) => {
    choice = { ...choice, ...change };
    redraw();
  };
  const run = picker("Run", (name) => choose({ run: name, rank: null, trace: null }));
  const rank = picker("Rank", (number) => choose({ rank: number }));
  const step = picker("Step", (key) => choose({ trace: key }));
  for (const own of [run, rank, step]) {
    const select = own.node.querySelector("select");
    select.ariaLabel = `${title} ${select.ariaLabel.toLowerCase()}`;
  }

  async function settle() {
    const asked = choice;
    const { live } = page.source;
    run.set(live ? runOptions(page.runs, asked.run) : [], asked.run);
    const overview = await page.source.overview(asked).catch((error) => {
      if (asked === choice) [rank, step].forEach((own) => own.set([]));
      throw error;
    });
    if (asked !== choice) return asked;
    // A file holds one run, so only its steps can be compared.
    const steps = overview.traces.map(traceOption);
    if (live) steps.unshift([null, "whole run"]);
    if (!steps.some(([key]) => key === choice.trace))
      choice.trace = live ? null : overview.highest_trace;
    rank.set(
      overview.ranks.length > 1 ? overview.ranks.map((own) => [own.rank, own.rank]) : [],
      overview.rank,
    );
    step.set(steps, choice.trace);
    const way = overview.traceable ? " Train with profiler.trace=auto." : "";
    if (!steps.length) throw new Error(`There is no traced step to compare.${way}`);
    const whole = choice.trace == null;
    const partial = whole
      ? overview.failure
      : overview.traces.some((own) => own.key === choice.trace && own.stopped_early);
    const warning =
      partial &&
      `${title}: the ${whole ? "run" : "step"} stopped early, so its peak may not be its whole need.`;
    return { ...choice, rank: overview.rank, warning };
  }

  return { node: card(title, [run.node, rank.node, step.node]), settle, run: () => choice.run };
}

const mood = (change) => (change > 0 ? "bad" : change < 0 ? "good" : "");

function tiles({ base, new: next }) {
  const change = base == null || next == null ? null : next - base;
  const percent =
    change != null && base > 0 && `${change > 0 ? "+" : ""}${((100 * change) / base).toFixed(1)}%`;
  return h(
    "div",
    { class: "tiles" },
    tile("Base peak", bytes(base)),
    tile("New peak", bytes(next)),
    tile(
      "Change",
      h("span", { class: mood(change) }, bytes(change, signed), percent && ` (${percent})`),
    ),
  );
}

function changeTable(group, title, settings) {
  const name = group === "categories" ? { cell: (row) => category(row.name) } : { kind: "code" };
  const change = (row) => h("span", { class: mood(row.change) }, bytes(row.change, signed));
  const columns = [
    { title, value: (row) => row.name, ...name },
    sizeColumn("Base", "base"),
    sizeColumn("New", "new"),
    sizeColumn("Change", "change", { cell: change }),
    { title: "", kind: "wide", cell: changeBar },
  ];
  const view = table(`Change by ${title.toLowerCase()}`, columns, {
    empty: "No change.",
    limit: 12,
    settings,
  });
  view.node.classList.add("changes");
  return view;
}

/** From the middle: to the right for growth. */
function changeBar({ change, largest }) {
  const width = (50 * Math.abs(change)) / largest;
  const style = `width: ${width}%; margin-left: ${change > 0 ? 50 : 50 - width}%`;
  return h("div", { class: `bar signed ${mood(change)}` }, h("i", { style }));
}
