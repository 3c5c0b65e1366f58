// The page inside TensorBoard, which imports this module and calls render().

import { start } from "./app.js";
import { h } from "./dom.js";

// Relative to this file, so that --path_prefix and proxies work.
const url = (path) => new URL(path, import.meta.url);

async function get(route, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(url(`${route}?${new URLSearchParams(given)}`)).catch(() => {
    throw new Error("TensorBoard does not answer. The page goes on when it is back.");
  });
  if (!response.ok) {
    throw new Error(`TensorBoard answered with error ${response.status}. Its log says why.`);
  }
  const { data, error } = await response.json();
  if (error) throw new Error(error);
  return data;
}

function prefixed(prefix, { run, rank, trace }) {
  return { [`${prefix}_run`]: run, [`${prefix}_rank`]: rank, [`${prefix}_trace`]: trace };
}

function load(element) {
  return new Promise((resolve, reject) => {
    element.onload = resolve;
    element.onerror = () => reject(new Error("A part of the page did not load. Reload it."));
    document.head.append(element);
  });
}

function watchTheme(setDark) {
  const body = parent.document.body;
  const follow = () => setDark(body.classList.contains("dark-mode"));
  new MutationObserver(follow).observe(body, { attributeFilter: ["class"] });
  follow();
}

export async function render() {
  await load(h("link", { rel: "stylesheet", href: url("style.css") }));
  start({
    live: true,
    plotly: load(h("script", { src: url("plotly.js") })),
    watchTheme,
    runs: () => get("runs"),
    version: (run) => get("version", { run }),
    overview: ({ run, rank }) => get("overview", { run, rank }),
    trace: (choice) => get("trace", choice),
    compare: (base, next) =>
      get("compare", { ...prefixed("base", base), ...prefixed("new", next) }),
  });
}
