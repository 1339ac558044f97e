// A vector times a matrix, with every cell in view. Pointing at a cell spells out its part in the result.

import { h } from "../dom.js";
import { number, t } from "../language.js";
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

function arithmetic({ vector, matrix, results, labels, digits }, row, column) {
  const factor = (value) => (value < 0 ? `(${number(value, digits)})` : number(value, digits));
  const term = (value, index) => [
    index > 0 && " + ",
    h(index === row ? "mark" : "span", {}, `${factor(value)} × ${factor(matrix[index][column])}`),
  ];
  const product = row !== null && vector[row] * matrix[row][column];
  return h(
    ".arithmetic",
    {},
    h("p.sum", {}, h("b", {}, labels[column]), ": ", vector.map(term), " = ", h("b", {}, number(results[column], 4))),
    h(
      "p.term",
      {},
      row === null
        ? t("product.hint")
        : `${factor(vector[row])} × ${factor(matrix[row][column])} = ${number(product, 4)}`,
    ),
  );
}

/**
 * `matrix` has a row for each number of `vector` and a column for each result. `field(value, row, column)` makes
 * cells editable, with a null column for the vector. `below` are more rows: [label, a cell for each column].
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
    return h("td", { ...look, ...events, tabindex: r === (row ?? 0) && c === column ? 0 : -1 }, number(value, digits));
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
        h("tfoot", {}, [[titles[1], results.map((value) => number(value, digits))], ...below].map(footer)),
      ),
    ),
    arithmetic(table, row, column),
  ];
}
