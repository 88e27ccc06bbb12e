"use strict";
// Names come from the model, so they enter the page only as text, never as markup.

const profile = JSON.parse(document.getElementById("data").textContent);
const steps = profile.steps.map((step, index) => {
  const least = Math.max(step.compute_ms, step.memory_ms);
  const known = least > 0 && step.ms > 0;
  return {
    ...step,
    index,
    // Data in a cache can come faster than the roofline allows.
    reached: known ? Math.min(least / step.ms, 1) : null,
    excess: known ? Math.max(step.ms - least, 0) : null,
    limit: !known ? null : step.compute_ms > step.memory_ms ? "compute" : "memory",
  };
});
const totalTime = sum(steps.map((step) => step.ms));

// Text

function sum(numbers) {
  return numbers.reduce((a, b) => a + b, 0);
}

function greatest(numbers) {
  return numbers.reduce((a, b) => Math.max(a, b), 0);
}

function scaled(number, base, units) {
  const power = Math.floor(Math.log(Math.max(number, 1)) / Math.log(base));
  const unit = Math.min(power, units.length - 1);
  return `${Number((number / base ** unit).toPrecision(3))} ${units[unit]}`;
}

const time = (ms) => scaled(ms * 1000, 1000, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const flops = (rate) => scaled(rate / 1e6, 1000, ["MFLOP/s", "GFLOP/s", "TFLOP/s"]);
const bandwidth = (rate) => scaled(rate / 1e6, 1000, ["MB/s", "GB/s", "TB/s"]);
const percent = (part, digits = 0) => `${(100 * part).toFixed(digits)}%`;
const ratio = (part, whole) => (whole > 0 ? part / whole : 0);

// Elements

const byId = (id) => document.getElementById(id);

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

/** Sets the named edges and extents, which are fractions of the parent's. */
function place(element, fractions) {
  for (const [name, part] of Object.entries(fractions)) element.style[name] = percent(part, 5);
}

function standFor(element, step) {
  element.dataset.kind = step.kind;
  element.dataset.step = step.index;
  element.addEventListener("click", () => choose(step, true));
}

/** About `count` round numbers, from 0 to below `end`. */
function ticks(end, count, least = 0) {
  if (!(end > 0)) return [];
  const decade = 10 ** Math.floor(Math.log10(end / count));
  const gap = Math.max(least, decade * [1, 2, 5, 10].find((n) => n * decade * count >= end));
  return Array.from({ length: Math.ceil(end / gap) }, (_, i) => i * gap);
}

// Summary

function showSummary() {
  document.title = `${profile.title}: Quench profile`;
  byId("title").textContent = profile.title;
  const inputs = profile.inputs.map((input) => `${input.name} [${input.at.join(", ")}]`);
  const device = `${profile.device}: ${profile.device_description}`;
  byId("setting").textContent = [device, profile.precision, ...inputs].join(" · ");

  const judged = steps.filter((step) => step.reached !== null);
  const reached = ratio(sum(judged.map((s) => s.reached * s.ms)), sum(judged.map((s) => s.ms)));
  const figures = {
    "Latency": time(profile.latency_ms),
    "Sum of steps": time(totalTime),
    "Kernels": profile.kernels,
    "Of the roofline": judged.length > 0 ? percent(reached) : "–",
    "Weights": size(profile.weight_bytes),
    "Arena": size(profile.arena_bytes),
  };
  for (const [name, value] of Object.entries(figures)) {
    const figure = add(byId("figures"), "div");
    add(figure, "dt", "", name);
    add(figure, "dd", "", value);
  }

  const { bytes_per_second, operations_per_second } = profile.roofline;
  const rates = Object.entries(operations_per_second).map(([name, r]) => `${flops(r)} in ${name}`);
  byId("roofline").textContent =
    `The roofline, as measured on this device: ${[bandwidth(bytes_per_second), ...rates].join(", ")}. ` +
    "Excess is the time that a step would save by reaching it.";
}

// Timeline

function showTimeline() {
  const timeline = byId("timeline");
  const end = greatest(steps.map((step) => step.start_ms + step.ms));
  const ruler = add(timeline, "div");
  const laneCount = greatest(steps.map((step) => step.lane)) + 1;
  const lanes = Array.from({ length: laneCount }, () => add(timeline, "div", "lane"));
  for (const step of steps.filter((step) => step.ms > 0)) {
    const bar = add(lanes[step.lane], "div", "bar");
    add(bar, "span", "", step.nodes[0] ?? step.kind);
    bar.title = `Step ${step.index}, ${time(step.ms)}\n${step.nodes.join("\n")}`;
    place(bar, { left: step.start_ms / end, width: step.ms / end });
    standFor(bar, step);
  }

  const zoom = () => {
    const view = byId("timeline-view");
    const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
    const factor = 2 ** byId("zoom").valueAsNumber;
    place(timeline, { width: factor });
    view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
    ruler.replaceChildren();
    for (const ms of ticks(end, 10 * factor)) {
      place(add(ruler, "div", "tick", `${Number(ms.toPrecision(6))} ms`), { left: ms / end });
    }
  };
  byId("zoom").addEventListener("input", zoom);
  zoom();

  const times = new Map();
  for (const step of steps) times.set(step.kind, (times.get(step.kind) ?? 0) + step.ms);
  for (const [kind, ms] of [...times].sort((a, b) => b[1] - a[1])) {
    const text = `${kind} ${percent(ratio(ms, totalTime))}`;
    add(byId("legend"), "li", "swatch", text).dataset.kind = kind;
  }
}

// Table

const columns = [
  { name: "Step", style: "number", value: (step) => step.index, ascends: true },
  { name: "Time", style: "number", value: (step) => step.ms, text: time },
  { name: "Share", style: "number", value: (s) => ratio(s.ms, totalTime), text: (p) => percent(p, 1) },
  { name: "Kind", style: "swatch", value: (step) => step.kind, ascends: true },
  { name: "Tactic", value: (step) => step.tactic, ascends: true },
  { name: "Precision", value: (step) => step.precision, ascends: true },
  { name: "Of roofline", style: "number meter", value: (step) => step.reached, text: percent },
  { name: "Limit", value: (step) => step.limit, ascends: true },
  { name: "Excess", style: "number", value: (step) => step.excess, text: time },
  { name: "ONNX nodes", style: "nodes", value: (step) => step.nodes.join(", "), ascends: true },
];

function showTable() {
  const { tHead, tBodies } = byId("steps");
  const rows = steps.map((step) => {
    const row = add(tBodies[0], "tr");
    for (const { style, value, text = String } of columns) {
      add(row, "td", style, value(step) === null ? "–" : text(value(step)));
    }
    row.style.setProperty("--fill", percent(step.reached ?? 0));
    row.tabIndex = 0;
    row.addEventListener("keydown", (event) => event.key === "Enter" && row.click());
    standFor(row, step);
    return row;
  });

  const sortBy = (column, heading) => {
    const before = heading.getAttribute("aria-sort");
    const ascends = before ? before === "descending" : column.ascends;
    for (const other of tHead.rows[0].cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascends ? "ascending" : "descending");
    const order = (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null); // Unknowns go last.
      return (ascends ? 1 : -1) * (typeof a === "string" ? a.localeCompare(b) : a - b);
    };
    const sorted = [...steps].sort((a, b) => order(column.value(a), column.value(b)));
    for (const step of sorted) tBodies[0].append(rows[step.index]);
  };
  for (const column of columns) {
    const heading = add(tHead.rows[0], "th", column.style?.includes("number") ? "number" : "");
    add(heading, "button", "", column.name).addEventListener("click", () => sortBy(column, heading));
    if (column.name === "Time") sortBy(column, heading);
  }

  byId("filter").addEventListener("input", ({ target }) => {
    for (const { index, kind, tactic, nodes, operators } of steps) {
      const words = [kind, tactic, ...nodes, ...operators].join("\n").toLowerCase();
      rows[index].hidden = !words.includes(target.value.toLowerCase());
    }
  });
}

// Memory plan

function showMemory() {
  const chart = byId("memory");
  const top = profile.arena_bytes;
  if (profile.arena.length === 0) {
    chart.hidden = true;
    byId("memory-note").textContent = "This run stores no intermediate values.";
    return;
  }
  for (const { tensor, offset, bytes, first_step, last_step } of profile.arena) {
    const block = add(chart, "div", "block");
    block.title = `${tensor || "scratch"}\n${size(bytes)}, steps ${first_step} to ${last_step}`;
    place(block, {
      left: first_step / steps.length,
      width: (last_step - first_step + 1) / steps.length,
      bottom: offset / top,
      height: bytes / top,
    });
    standFor(block, steps[first_step]);
  }
  for (const part of [0, 0.5, 1]) {
    place(add(chart, "div", "tick size", size(part * top)), { bottom: part });
  }
  for (const step of ticks(steps.length, 10, 1)) {
    place(add(chart, "div", "tick step", `step ${step}`), { left: step / steps.length });
  }
  const live = steps.map((step) => step.live_bytes);
  const peak = greatest(live);
  const unshared = sum(profile.arena.map((block) => block.bytes));
  byId("memory-note").textContent =
    "Each box is a value: its place in the arena, and the steps that it lives through. " +
    `The values add up to ${size(unshared)}. ` +
    `The most alive at once is ${size(peak)}, at step ${live.indexOf(peak)}. ` +
    `With its alignment and gaps, the arena takes ${size(top)}.`;
}

// The chosen step

function choose(step, reveal) {
  for (const element of document.querySelectorAll("[data-step]")) {
    const index = Number(element.dataset.step);
    element.classList.toggle("chosen", index === step.index);
    element.classList.toggle("awaited", step.after.includes(index));
  }
  const facts = [step.kind, step.tactic, step.precision, time(step.ms)];
  if (step.ms > 0 && step.operations > 0) facts.push(flops((1000 * step.operations) / step.ms));
  if (step.ms > 0 && step.bytes > 0) facts.push(bandwidth((1000 * step.bytes) / step.ms));
  if (step.after.length > 0) facts.push(`after ${step.after.join(", ")}`);
  const details = byId("details");
  details.replaceChildren();
  add(details, "strong", "", `Step ${step.index}: `);
  add(details, "span", "", facts.filter(Boolean).join(" · "));
  add(details, "p", "", step.nodes.map((node, i) => `${node} (${step.operators[i]})`).join(", "));

  const bar = document.querySelector(".bar.chosen");
  const view = byId("timeline-view");
  if (reveal && bar) view.scrollLeft = bar.offsetLeft + (bar.offsetWidth - view.clientWidth) / 2;
}

showSummary();
showTimeline();
showTable();
showMemory();
if (steps.length > 0) choose(steps.reduce((a, b) => (b.ms > a.ms ? b : a)), false);
