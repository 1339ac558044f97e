// A block of the toy at the last position, step by step: what comes out of each step goes into a later one.

import { operand, placesFor, printed, rounded, sum } from "../arithmetic.js";
import { h } from "../dom.js";
import { t } from "../language.js";
import { state, update } from "../state.js";
import { card, largestOf, note, segmented, tint } from "../widgets.js";
import { product } from "./product.js";

const DIGITS = 3;
const opened = { layer: 0, step: "W_Q" };

const indices = (values) => values.map((_, index) => `[${index}]`);
const cells = (values) => values.map((value) => printed(value, DIGITS));

function multiplied(name, { tokens, after, earlier, ...numbers }) {
  const named = tokens?.map(({ position, text }) => `${position} ${text.trim()}`);
  const table = product("inner", {
    ...numbers,
    labels: name === "scores" ? named : indices(numbers.results),
    titles: [t("scores.in"), t("scores.out")],
    digits: DIGITS,
    below: after && [[name === "scores" ? "softmax" : "ReLU", cells(after)]],
  });
  const rows = earlier?.count ? [t("toy.earlier", earlier), ...named] : named;
  return [
    table,
    name === "scores" &&
      earlier.count > 0 &&
      note(t("toy.rest", { ...earlier, weight: printed(earlier.weight, DIGITS) })),
    name === "blend" && note(t("toy.rows", { rows: rows.join(", ") })),
    name === "blend" && state.settings.off.some(([layer]) => layer === opened.layer) && h("p.aside", {}, t("toy.off")),
  ];
}

/** A line of arithmetic. `compute` and `write` pass each operand through the function that they are given. */
function line(label, result, compute, write) {
  const places = placesFor(compute, result, DIGITS);
  const value = compute((one) => rounded(one, places));
  const left = write((one) => operand(one, places));
  return h("p.sum", {}, h("b", {}, label), ": ", left, " ≈ ", h("b", {}, printed(value, DIGITS)));
}

function normalised({ stream, added, results }) {
  const sums = stream.map((value, index) => value + added[index]);
  const count = sums.length;
  const mean = sum(sums) / count;
  const centred = sums.map((value) => value - mean);
  const spread = Math.sqrt(sum(centred.map((value) => value ** 2)) / count);
  const rows = { stream, added, sum: sums, centred, divided: results };
  const largest = 1.6 * largestOf(Object.values(rows).flat());
  const row = ([name, values]) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, t(`toy.${name}`)),
      values.map((value) => h("td", tint(value, largest), printed(value, DIGITS))),
    );
  const headings = indices(sums).map((label) => h("th", { scope: "col" }, label));
  return [
    h(
      ".scroller",
      {},
      h(
        "table.product",
        {},
        h("thead", {}, h("tr", {}, h("th"), headings)),
        h("tbody", {}, Object.entries(rows).map(row)),
      ),
    ),
    h(
      ".arithmetic",
      {},
      line(
        t("toy.mean"),
        mean,
        (p) => sum(sums.map(p)) / count,
        (p) => `(${sums.map(p).join(" + ")}) ÷ ${count}`,
      ),
      line(
        t("toy.spread"),
        spread,
        (p) => Math.sqrt(sum(centred.map((value) => p(value) ** 2)) / count),
        (p) => `√((${centred.map((value) => `${p(value)}²`).join(" + ")}) ÷ ${count})`,
      ),
      line(
        "[0]",
        results[0],
        (p) => (p(stream[0]) + p(added[0]) - p(mean)) / p(spread),
        (p) => `(${p(stream[0])} + ${p(added[0])} − ${p(mean)}) ÷ ${p(spread)}`,
      ),
    ),
  ];
}

export function toyBlocks(blocks) {
  const block = blocks[opened.layer];
  const picker = (key, label, options) =>
    segmented(label, opened[key], options, (value) => {
      opened[key] = value;
      update();
    });
  const layers = blocks.map((_, layer) => [layer, `${t("block")} ${layer}`]);
  const steps = Object.keys(block).map((name) => [name, name.startsWith("W_") ? name : t(`toy.${name}`)]);
  const numbers = block[opened.step];
  return card(
    "inner",
    t("scores.inner"),
    h(".row", {}, picker("layer", t("block"), layers), picker("step", t("toy.step"), steps)),
    note(t(`step.${opened.step}`), " ", t("toy.rounded")),
    numbers.stream ? normalised(numbers) : multiplied(opened.step, numbers),
  );
}
