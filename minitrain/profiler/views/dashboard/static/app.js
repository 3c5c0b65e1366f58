// The frame of the page: its pickers and tabs, and keeping up with a run that is still training.
//
// A tab's `make(page, settings)` returns { node, draw }. A view lives as long as what it shows, so
// its zoom and order last through new steps, other tabs and a change of theme. What it puts into
// `settings`, such as a search, also lasts into the view of another step or run. A view that shows
// other runs than the chosen one names them in `runs()`, and is drawn again when they change.

import { compareView } from "./compare.js";
import { code, fill, h, message, picker, runOptions, warnings, whyNoTrace } from "./dom.js";
import { traceOption } from "./format.js";
import { modulesView } from "./modules.js";
import { overviewView } from "./overview.js";
import { tensorsView } from "./tensors.js";
import { timelineView } from "./timeline.js";
import { Trace } from "./trace.js";

const POLL_MS = 2000;
const TABS = {
  Overview: { make: overviewView },
  Timeline: { make: timelineView, traced: true },
  Modules: { make: modulesView, traced: true },
  Tensors: { make: tensorsView, traced: true },
  Compare: { make: compareView },
};

const noRuns = () =>
  message(
    "There is no minitrain run in this logdir. Start one with ",
    code("minitrain train CONFIG"),
    ", or point ",
    code("--logdir"),
    " at the folder above your runs.",
  );

/** `source` is where the data comes from: see served.js and embedded.js. */
export function start(source) {
  const choice = { tab: "Overview", run: null, rank: null, trace: null };
  const page = { source, choose, runs: [], run: null, overview: null, trace: null };
  const loaded = {}; // what page.overview, page.trace and the panel were last made from
  const views = new Map();
  let queue = Promise.resolve();
  let requests = 0;

  const pickers = {
    run: picker("Run", (run) => choose({ run, rank: null, trace: null })),
    rank: picker("Rank", (rank) => choose({ rank })),
    trace: picker("Step", (trace) => choose({ trace })),
  };
  const names = Object.keys(TABS);
  const buttons = names.map((tab) =>
    h("button", { role: "tab", "aria-controls": "panel", onclick: () => choose({ tab }) }, tab),
  );
  const problem = h("div", { class: "card message", role: "alert", hidden: "" });
  const panel = h("div", { id: "panel", role: "tabpanel" }, message("Reading the run…"));
  const main = h("main", {}, problem, panel);
  const tabs = h("div", { role: "tablist", onkeydown: moveTab }, buttons);
  const controls = h(
    "div",
    { class: "controls" },
    Object.values(pickers).map(({ node }) => node),
  );
  document.body.append(h("header", {}, h("div", {}, tabs, controls)), main);

  function moveTab(event) {
    const step = { ArrowRight: 1, ArrowLeft: names.length - 1 }[event.key];
    if (!step) return;
    const next = (names.indexOf(choice.tab) + step) % names.length;
    buttons[next].focus();
    choose({ tab: names[next] });
  }

  function choose(change) {
    if (change.tab && change.tab !== choice.tab) scrollTo(0, 0);
    Object.assign(choice, change);
    buttons.forEach((button, index) => {
      button.setAttribute("aria-selected", names[index] === choice.tab);
      button.tabIndex = names[index] === choice.tab ? 0 : -1;
    });
    panel.setAttribute("aria-label", choice.tab);
    controls.hidden = choice.tab === "Compare"; // each side has its own
    panel.setAttribute("aria-busy", true);
    loaded.panel = null;
    return update(false);
  }

  /** Updates take turns, and one that a later one has overtaken changes nothing. */
  function update(polling) {
    const request = ++requests;
    const current = () => request === requests;
    queue = queue.then(async () => {
      if (!current()) return;
      let failure = null;
      await refresh(polling, current).catch((error) => (failure = error));
      if (!current()) return;
      // What is on show stays through a failed poll, but not under another run's name.
      if (failure && !loaded.panel) fill(panel);
      fill(problem, failure?.message);
      problem.hidden = !failure;
      if (failure) controls.hidden = false;
      panel.setAttribute("aria-busy", false);
    });
    return queue;
  }

  async function refresh(polling, current) {
    if (polling || !page.runs.length) page.runs = await source.runs();
    choice.run ??= page.runs[0] ?? null;
    pickers.run.set(choice.run == null ? [] : runOptions(page.runs, choice.run), choice.run);
    if (choice.run == null) return show("no runs", noRuns);

    const { run, rank, tab } = choice;
    if (polling || page.run !== run || page.overview.rank !== rank) {
      if (page.run !== run) [pickers.rank, pickers.trace].forEach((own) => own.set([]));
      const version = await source.version(run);
      if (loaded.overview !== JSON.stringify([run, rank, version])) {
        const overview = await source.overview({ run, rank });
        if (!current()) return;
        Object.assign(page, { run, overview });
        choice.rank = overview.rank; // so that the page stays here if another rank goes higher
        loaded.overview = JSON.stringify([run, overview.rank, version]);
      }
    }
    if (!current()) return;
    const { overview } = page;
    const { traced } = TABS[tab];
    if (traced && !overview.traces.some(({ key }) => key === choice.trace)) {
      choice.trace = overview.highest_trace;
    }
    setPickers(tab, overview);
    if (traced && !choice.trace)
      return show(`no trace ${overview.status}`, () => message(whyNoTrace(overview)));

    const row = traced && overview.traces.find(({ key }) => key === choice.trace);
    const subject = JSON.stringify([run, overview.rank, row]);
    if (traced && loaded.trace !== subject) {
      page.trace = new Trace(await source.trace({ run, rank: overview.rank, trace: row.key }));
      loaded.trace = subject;
    }
    await source.plotly;
    if (!current()) return;
    const view = viewOf(tab, subject);
    const versions = (view.runs?.() ?? []).map((name) => source.version(name).catch(() => null));
    const state = [loaded.overview, [...page.runs].sort(), await Promise.all(versions)];
    // A trace never changes, so new steps leave its tabs alone.
    if (current()) await show(traced ? subject : JSON.stringify(state), () => view);
  }

  function setPickers(tab, { ranks, rank, worst_rank, traces }) {
    const rankOptions = ranks.map((own) => [
      own.rank,
      own.rank + (own.rank === worst_rank ? " (highest peak)" : ""),
    ]);
    pickers.rank.set(ranks.length > 1 ? rankOptions : [[rank, rank]], rank);
    pickers.trace.set(TABS[tab].traced ? traces.map(traceOption) : [], choice.trace);
  }

  function viewOf(tab, subject) {
    const old = views.get(tab);
    if (old?.subject !== subject) {
      old?.node.querySelectorAll(".chart").forEach((node) => Plotly.purge(node));
      const settings = old?.settings ?? {};
      const view = TABS[tab].make(page, settings);
      const node = h("div", {}, TABS[tab].traced && warnings(page.trace.notes), view.node);
      views.set(tab, { subject, settings, ...view, node });
    }
    return views.get(tab);
  }

  async function show(content, make) {
    if (loaded.panel === content) return;
    const made = make();
    const node = made.node ?? made;
    if (panel.firstChild !== node) fill(panel, node);
    loaded.panel = content;
    await made.draw?.();
  }

  async function poll(tookBefore = 0) {
    await queue;
    const began = performance.now();
    const first = !page.run; // its time goes on loading code, here and in the server
    // The frame has no width while another of TensorBoard's tabs is open.
    if (!document.hidden && main.clientWidth) await update(true);
    // A long run takes a while to read, and the machine has training to do. One stall is no sign.
    const took = first ? 0 : performance.now() - began;
    setTimeout(poll, Math.max(POLL_MS, 10 * Math.min(took, tookBefore)), took);
  }

  let width = main.clientWidth;
  new ResizeObserver(() => {
    if (main.clientWidth && main.clientWidth !== width) choose({});
    width = main.clientWidth || width;
  }).observe(main);
  source.watchTheme((dark) => {
    document.documentElement.classList.toggle("dark", dark);
    choose({});
  });
  if (source.live) setTimeout(poll, POLL_MS);
}
