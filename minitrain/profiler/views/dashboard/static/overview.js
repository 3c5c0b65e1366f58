// The Overview tab: the verdict first, then its evidence.

import {
  badge,
  bar,
  breakdown,
  bytes,
  card,
  fill,
  h,
  hint,
  link,
  refill,
  sizeColumn,
  table,
  tile,
  warnings,
  whyNoTrace,
} from "./dom.js";
import { count, number, share, words } from "./format.js";
import { stepsCard } from "./steps.js";
import { tensorTable } from "./tensors.js";

const MOODS = { finished: "good", running: "busy" };
const status = (name) => h("span", { class: `status ${MOODS[name] ?? "bad"}` }, words(name));
const onRank = ({ rank, ranks }) => (ranks.length > 1 ? ` on rank ${rank}` : "");

export function overviewView(page, settings) {
  const [failure, top, middle, bottom] = [h("div"), h("div"), h("div"), h("div")];
  const steps = stepsCard(page, settings);
  const ranks = rankTable(page, settings);
  const ranksCard = card("Ranks", null, ranks.node);
  let failed; // the failure on show, whose table keeps its order and length
  function draw() {
    const { overview } = page;
    const next = JSON.stringify(overview.failure);
    if (next !== failed) fill(failure, overview.failure && failureCard(overview.failure));
    failed = next;
    refill(top, tiles(overview));
    refill(middle, warnings([overview.cut_off, overview.notes]), findingsCard(overview));
    ranksCard.hidden = overview.ranks.length < 2;
    ranks.set(overview.ranks);
    refill(bottom, h("div", { class: "columns" }, peakCard(page), phasesCard(overview)));
    return steps.draw();
  }
  return { node: h("div", {}, failure, top, middle, ranksCard, steps.node, bottom), draw };
}

function failureCard(failure) {
  const title = failure.out_of_memory ? "Out of memory" : "The run stopped early";
  const live = Object.keys(failure.categories).length > 0 && [
    h("h3", {}, "Live at that moment"),
    breakdown("Categories at the failure").set(failure.categories),
    h("h3", {}, "Largest tensors"),
    tensorTable("Tensors at the failure", { limit: 5, sparse: failure.tensors }).set(
      failure.tensors,
    ),
  ];
  const advice = failure.advice && h("ul", { class: "findings" }, h("li", {}, failure.advice));
  const node = card(title, null, h("p", { class: "lead" }, failure.sentence), advice, live);
  node.classList.add("failure");
  return node;
}

function tiles(overview) {
  const { steps, peak_bytes: peak, limit_bytes: limit } = overview;
  const own = overview.ranks.find(({ rank }) => rank === overview.rank);
  const tests = steps.test.count ? ` and ${number(steps.test.count)} test` : "";
  // The peak may be from before the limit was set.
  const fits = peak != null && limit && peak <= limit && !overview.lower_since_resume;
  const ofLimit = fits && [share(peak, limit), " of the ", bytes(limit), " limit"];
  return h(
    "div",
    { class: "tiles" },
    tile(
      "Status",
      status(overview.status),
      `${count(steps.train.count, "step")}${tests} on ${overview.device}`,
    ),
    tile("Peak", bytes(peak), [ofLimit || "of tensors, over the run", onRank(overview)]),
    tile("End of step", bytes(own.end_bytes), "of tensors, after the latest step"),
    tile("Process", bytes(own.process_bytes), "at most, as top shows it"),
  );
}

function findingsCard(overview) {
  const { verdict, findings, failure, peak_bytes, reconciliation } = overview;
  const items = findings.map(({ kind, message }) => {
    const colon = message.indexOf(":") + 1;
    return h(
      "li",
      { "data-kind": kind },
      h("strong", {}, message.slice(0, colon)),
      message.slice(colon),
    );
  });
  const none = peak_bytes == null || failure ? "" : `No findings${onRank(overview)}. `;
  return h(
    "section",
    { class: "card" },
    h("h2", { class: "lead" }, verdict),
    items.length > 0 && h("ul", { class: "findings", "aria-label": "Findings" }, items),
    hint(items.length ? "" : none, reconciliation),
  );
}

function rankTable(page, settings) {
  const worst = () => page.overview.ranks.find(({ rank }) => rank === page.overview.worst_rank);
  const most = () => Math.max(...page.overview.ranks.map((own) => own.peak_bytes ?? 0));
  const name = ({ rank, left }) => [
    rank === page.overview.rank
      ? h("strong", {}, `rank ${rank}`)
      : link(`rank ${rank}`, () => page.choose({ rank })),
    rank === worst().rank && worst().peak_bytes != null && badge("highest peak", "warn"),
    left && badge("left at a resume"),
  ];
  const columns = [
    { title: "Rank", value: (row) => row.rank, cell: name, kind: "tight" },
    {
      title: "Status",
      value: (row) => row.status,
      cell: (row) => status(row.status),
      kind: "tight",
    },
    sizeColumn("Peak", "peak_bytes"),
    { title: "", kind: "wide", cell: (row) => bar(row.peak_bytes, most()) },
    sizeColumn("End of step", "end_bytes"),
    sizeColumn("Process", "process_bytes"),
  ];
  return table("Ranks", columns, { settings });
}

function peakCard({ overview, choose }) {
  const trace = overview.traces.find(({ key }) => key === overview.highest_trace);
  if (!trace) return card("What the peak is made of", null, hint(whyNoTrace(overview)));
  const open = link("Open its timeline", () => choose({ tab: "Timeline", trace: trace.key }));
  const where = hint(
    bytes(trace.peak_bytes),
    ` in ${trace.phase} of ${trace.name}, the highest traced step.`,
  );
  return card(
    "What the peak is made of",
    open,
    where,
    warnings(trace.notes),
    breakdown("Categories").set(trace.categories),
  );
}

function phasesCard(overview) {
  const step = overview.highest_step;
  if (!step) return null;
  const rows = Object.entries(step.phases).map(([name, sizes]) => ({ name, ...sizes }));
  const phases = table("Phases", [
    { title: "Phase", cell: (row) => row.name },
    { title: "Peak", kind: "number", cell: (row) => bytes(row.peak_bytes) },
    { title: "At its end", kind: "number", cell: (row) => bytes(row.end_bytes) },
    { title: "", kind: "wide", cell: (row) => bar(row.peak_bytes, step.peak_bytes) },
  ]);
  const which = hint(
    `${step.mode === "test" ? "Test step" : "Step"} ${step.step}, which has the peak${onRank(overview)}.`,
  );
  return card("Peak by phase", null, which, phases.set(rows));
}
