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

/** The residual sum and the norm, each number from the ones before it as `shown` prints them. */
function normalise({ stream, added }, shown) {
  const sums = stream.map((value, index) => shown(value) + shown(added[index]));
  const mean = shown(sum(sums) / sums.length);
  const centred = sums.map((value) => value - mean);
  const spread = shown(Math.sqrt(sum(centred.map((value) => value ** 2)) / sums.length));
  return { mean, spread, stream, added, sums, centred, divided: centred.map((value) => value / spread) };
}

function normalised(numbers) {
  const places = placesFor((shown) => normalise(numbers, shown).divided, numbers.results, DIGITS);
  const { mean, spread, ...rows } = normalise(numbers, (value) => rounded(value, places));
  const largest = 1.6 * largestOf(Object.values(rows).flat());
  const row = ([name, values]) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, t(`toy.${name}`)),
      values.map((value) => h("td", tint(value, largest), printed(value, name === "divided" ? DIGITS : places))),
    );
  const headings = indices(rows.sums).map((label) => h("th", { scope: "col" }, label));
  const head = h("thead", {}, h("tr", {}, h("th"), headings));
  const averaged = (values, power) =>
    `(${values.map((value) => operand(value, places) + power).join(" + ")}) ÷ ${values.length}`;
  const line = (key, left, value) =>
    h("p.sum", {}, h("b", {}, t(key)), `: ${left} ≈ `, h("b", {}, printed(value, places)));
  return [
    h(".scroller", {}, h("table.product", {}, head, h("tbody", {}, Object.entries(rows).map(row)))),
    h(
      ".arithmetic",
      {},
      line("toy.mean", averaged(rows.sums, ""), mean),
      line("toy.spread", `√(${averaged(rows.centred, "²")})`, spread),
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
    note(t(`step.${opened.step}`), " ", !numbers.stream && t("toy.rounded")),
    numbers.stream ? normalised(numbers) : multiplied(opened.step, numbers),
  );
}
