// One traced step. Each allocation or free is a moment, and moment 0 is what was there already.

import { COLOURS } from "./format.js";

export class Trace {
  constructor({ blocks: { start, end, bytes, labels }, ...rest }) {
    Object.assign(this, rest);
    const columns = Object.entries(labels);
    this.blocks = start.map((_, i) => {
      const block = { start: start[i], end: end[i] ?? Infinity, bytes: bytes[i] };
      for (const [field, { values, indexes }] of columns) block[field] = values[indexes[i]];
      return block;
    });
  }

  /** Largest first. */
  liveAt(moment) {
    const live = this.blocks.filter((block) => block.start <= moment && moment < block.end);
    return live.sort((a, b) => b.bytes - a.bytes);
  }

  phaseAt(moment) {
    return latest(this.phases, moment)?.[1] ?? "other";
  }

  /** [start, module, kind] of the innermost module that was running, if any was. */
  spanAt(moment) {
    const span = latest(this.spans, moment);
    return span?.[1] == null ? null : span;
  }

  /** The live bytes at each moment, in all and by category, its block, and its place on the chart. */
  replay() {
    const total = new Float64Array(this.moments);
    const curves = new Map([...COLOURS.keys()].map((name) => [name, null]));
    const events = new Array(this.moments);
    for (const block of this.blocks) {
      if (!curves.get(block.category)) curves.set(block.category, new Float64Array(this.moments));
      for (const changes of [total, curves.get(block.category)]) {
        changes[block.start] += block.bytes;
        if (block.end < this.moments) changes[block.end] -= block.bytes;
      }
      if (block.start) events[block.start] = block;
      if (block.end < this.moments) events[block.end] = block;
    }
    const categories = [...curves].filter(([, curve]) => curve);
    for (const curve of [total, ...categories.map(([, own]) => own)]) {
      for (let moment = 1; moment < curve.length; moment++) curve[moment] += curve[moment - 1];
    }
    return { total, categories, events, ...layOut(events) };
  }
}

/**
 * Where each moment lies along the chart, from 0 to 1. A larger allocation gets more room: an
 * optimizer makes thousands of four-byte scalars, which would crowd out forward and backward.
 */
function layOut(events) {
  const widths = Array.from(events, (block) => Math.sqrt(block?.bytes || 1));
  const whole = widths.reduce((a, b) => a + b);
  const edges = [0];
  for (const width of widths) edges.push(edges.at(-1) + width / whole);
  return { edges, centres: widths.map((_, moment) => (edges[moment] + edges[moment + 1]) / 2) };
}

/** The last of `rows`, which are sorted by their first field, to start by `moment`. */
function latest(rows, moment) {
  let [low, high] = [0, rows.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (rows[middle][0] <= moment) low = middle + 1;
    else high = middle;
  }
  return rows[low - 1];
}

/** The moments to draw between two places: each bucket's lowest and highest, so no spike is lost. */
export function thin({ total, centres }, from, to, buckets) {
  const first = Math.max(
    0,
    centres.findLastIndex((x) => x <= from),
  );
  const last = Math.min(centres.length - 1, centres.findLastIndex((x) => x < to) + 1);
  const bucket = (moment) => Math.floor(((centres[moment] - from) / (to - from)) * buckets);
  const kept = new Set([first, last]);
  let [low, high] = [first, first];
  for (let moment = first; moment <= last; moment++) {
    if (total[moment] < total[low]) low = moment;
    if (total[moment] > total[high]) high = moment;
    if (moment === last || bucket(moment + 1) !== bucket(moment)) {
      kept.add(low).add(high);
      low = high = moment + 1;
    }
  }
  return [...kept].sort((a, b) => a - b);
}

/** { name, bytes, count, categories } for each name that `key` gives, largest first. */
export function groupBy(blocks, key) {
  const groups = new Map();
  for (const block of blocks) {
    for (const name of [key(block)].flat()) {
      if (!groups.has(name)) groups.set(name, { name, bytes: 0, count: 0, categories: new Map() });
      const group = groups.get(name);
      group.bytes += block.bytes;
      group.count += 1;
      group.categories.set(
        block.category,
        (group.categories.get(block.category) ?? 0) + block.bytes,
      );
    }
  }
  return [...groups.values()].sort((a, b) => b.bytes - a.bytes);
}
