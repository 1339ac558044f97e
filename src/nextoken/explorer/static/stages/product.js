// A vector times a matrix, with every cell in view. Pointing at a cell spells out its part in the result.

import { equals, operand, placesFor, placesOf, printed, rounded, sum, times } from "../arithmetic.js";
import { h } from "../dom.js";
import { t } from "../language.js";
import { update } from "../state.js";
import { largestOf, roving, tint } from "../widgets.js";

const pointed = new Map(); // by table: [row, column]

function point(name, row, column) {
  const at = () => {
    pointed.set(name, [row, column]);
    update();
  };
  return { onpointerenter: at, onfocus: at };
}

/** Typed numbers are written in full. The model's have as many places as it takes to reach the engine's result. */
function arithmetic({ vector, matrix, results, labels, digits, field, root }, row, column) {
  const pairs = vector.map((value, index) => [value, matrix[index][column]]);
  const total = (shown) => sum(pairs.map(([a, b]) => shown(a) * shown(b))) / Math.sqrt(root ?? 1);
  const needed = placesFor(total, results[column], digits);
  const places = (value) => (field ? placesOf(value) : needed);
  const longest = (some) => Math.max(...some.map(([a, b]) => places(a) + places(b)));
  const inFull = (value, some) => placesOf(rounded(value, longest(some)), 4);

  const term = (pair, index) => [
    index > 0 && " + ",
    h(index === row ? "mark" : "span", {}, pair.map((value) => operand(value, places(value))).join(" × ")),
  ];
  const value = total((one) => rounded(one, places(one)));
  const shown = field ? inFull(value, pairs) : digits;
  const left = root
    ? ["(", pairs.map(term), `) ÷ √${root} ≈ `]
    : [pairs.map(term), equals(value, longest(pairs), shown)];
  const part = ([a, b]) => times([a, places(a)], [b, places(b)], field ? inFull(a * b, [[a, b]]) : 4);
  return h(
    ".arithmetic",
    {},
    h("p.sum", {}, h("b", {}, labels[column]), ": ", left, h("b", {}, printed(value, shown))),
    h("p.term", {}, row === null ? t("product.hint") : part(pairs[row])),
  );
}

/**
 * `matrix` has a row for each number of `vector` and a column for each result. `field(value, row, column)` makes
 * cells editable, with a null column for the vector. `below` are more rows: [label, a cell for each column].
 * With `root`, each sum is divided by its square root.
 */
export function product(name, table) {
  const { vector, matrix, results, labels, titles, digits, chosen, field, below = [] } = table;
  const [lastRow, lastColumn] = pointed.get(name) ?? [null, chosen ?? 0];
  const row = lastRow !== null && lastRow < vector.length ? lastRow : null;
  const column = Math.min(lastColumn, results.length - 1);
  const largest = 1.6 * largestOf(matrix.flat());

  const cell = (value, r, c) => {
    const events = point(name, r, c ?? column);
    const look = tint(value, c === null ? 1.6 * largestOf(vector) : largest);
    look.class.push(c === null && "input", r === row && (c ?? column) === column && "pointed");
    if (field) return h("td", { ...look, onpointerenter: events.onpointerenter }, field(value, r, c, events.onfocus));
    return h("td", { ...look, ...events, tabindex: r === (row ?? 0) && c === column ? 0 : -1 }, printed(value, digits));
  };
  const line = (value, r) =>
    h(
      "tr",
      {},
      cell(value, r, null),
      h("td.times", {}, "×"),
      matrix[r].map((weight, c) => cell(weight, r, c)),
    );
  const marks = (c) => ({
    class: [c === column && "lit", c === chosen && "chosen"],
    onpointerenter: point(name, null, c).onpointerenter,
  });
  const footer = ([label, cells]) =>
    h(
      "tr",
      {},
      h("th", { colspan: 2, scope: "row" }, label),
      cells.map((content, c) => h("td", marks(c), content)),
    );
  return [
    h(
      ".scroller",
      field ? {} : roving(titles[0], results.length + 1),
      h(
        "table.product",
        { class: results.length > 8 && "dense" },
        h(
          "thead",
          {},
          h(
            "tr",
            {},
            h("th.label", {}, titles[0]),
            h("td"),
            labels.map((label, c) => h("th", { ...marks(c), scope: "col" }, table.headings?.[c] ?? label)),
          ),
        ),
        h("tbody", {}, vector.map(line)),
        h("tfoot", {}, [[titles[1], results.map((value) => printed(value, digits))], ...below].map(footer)),
      ),
    ),
    arithmetic(table, row, column),
  ];
}
