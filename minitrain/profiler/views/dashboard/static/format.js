// Sizes, names and colours, worded as the terminal words them.

// In the order of stacking: what stays for the whole step lies at the bottom.
export const COLOURS = new Map([
  ["parameters", "#4f86c6"],
  ["buffers", "#a9cbe8"],
  ["optimizer_state", "#a27cc4"],
  ["retained", "#a9805f"],
  ["ddp_buckets", "#f2a7c3"],
  ["gradients", "#e5646b"],
  ["fsdp_gathered", "#c3cc52"],
  ["inputs", "#58a85c"],
  ["activations", "#f2ad4b"],
  ["temporaries", "#4fbdb5"],
  ["unattributed", "#a3a8b0"],
]);

export const NOT_MEASURED = "not measured";
const UNITS = [
  ["GiB", 2 ** 30, 2],
  ["MiB", 2 ** 20, 1],
  ["KiB", 2 ** 10, 1],
  ["B", 1, 0],
].map(([name, scale, digits]) => ({
  name,
  scale,
  // Ties go to the even digit, as in Python, and sizes are often exact ties.
  number: new Intl.NumberFormat("en-US", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
    roundingMode: "halfEven",
    useGrouping: false,
  }),
}));

export const unitFor = (bytes) => UNITS.find((u) => Math.abs(bytes) >= u.scale) ?? UNITS.at(-1);

export function size(bytes) {
  if (bytes == null) return NOT_MEASURED;
  const unit = unitFor(bytes);
  return `${unit.number.format(bytes / unit.scale)} ${unit.name}`;
}

export function share(part, whole) {
  const percent = whole ? (100 * part) / whole : 0;
  return percent > 0 && percent < 0.5 ? "<1%" : `${Math.round(percent)}%`;
}

export const colour = (category) => COLOURS.get(category) ?? COLOURS.get("unattributed");
export const signed = (bytes) => (bytes > 0 ? "+" : "") + size(bytes);
export const number = (value) => value.toLocaleString("en-US");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const sum = (blocks) => blocks.reduce((total, block) => total + block.bytes, 0);

export const traceOption = ({ key, name, peak_bytes, stopped_early }) => [
  key,
  `${name} (${stopped_early ? "stopped at " : ""}${size(peak_bytes)})`,
];

export const moduleName = (module) => (module == null ? "(no module)" : module || "(model)");
export const opName = (op) => op?.replace(/^aten::/, "") ?? null;
export const shapeName = ({ dtype, shape }) =>
  (dtype ?? "") + (shape ? `[${shape.join(", ")}]` : "") || null;
