// The training lesson's embeddings: a flat map of their directions, and the pairs that are most alike.

import { h } from "../dom.js";
import { number, t } from "../language.js";
import { visible } from "../text.js";
import { card, meter, note, token } from "../widgets.js";

const COLUMNS = 36; // the map's width in characters
const LINES = 14;
const PAIRS = 5;

/** In characters of a fixed-width font, where those of East Asia and emoji take two. */
const widthOf = (text) => text.length + (text.match(/[\u2600-\ud7ff\uf900-\uffef]/g)?.length ?? 0);

/**
 * Each label goes beside its dot, on the nearest line where it covers no other. There are at least as many lines as
 * labels, so one is always free.
 */
function layOut(labels, points, lines) {
  const placed = [];
  for (const [index, text] of labels.entries()) {
    const [x, y] = points[index].map((value) => 0.5 + 0.46 * value);
    const width = Math.min(widthOf(text), COLUMNS);
    const beside = x > 0.5 ? x * COLUMNS - width - 1 : x * COLUMNS + 1;
    const column = Math.min(Math.max(beside, 0), COLUMNS - width);
    const free = (line) =>
      placed.every(
        (one) => one.line !== line || one.column > column + width + 1 || column > one.column + one.width + 1,
      );
    const distance = (line) => Math.abs(line + 0.5 - y * lines);
    const line = [...Array(lines).keys()].sort((a, b) => distance(a) - distance(b)).find(free);
    placed.push({ text, x, y, column, line, width });
  }
  return placed;
}

export function wordMap({ words, map: { ids, points, cosines, first } }) {
  const names = ids.map((id) => words[id]);
  const lines = Math.max(LINES, ids.length);
  const mark = ({ text, x, y, column, line, width }) => [
    h("span.dot", { vars: { x, y } }),
    h("span.name", { vars: { column, line, width } }, text),
  ];
  const pairs = names.flatMap((_, a) => names.slice(0, a).map((_, b) => [b, a]));
  pairs.sort(([a, b], [c, d]) => cosines[c][d] - cosines[a][b]);
  const pair = ([a, b]) =>
    h(
      "li",
      {},
      h("span", {}, token(names[a]), " ", token(names[b])),
      meter([h("s", {}, number(first[a][b], 2)), number(cosines[a][b], 2)], cosines[a][b]),
    );
  const marks = layOut(names.map(visible), points, lines).map(mark);
  return card(
    "drift",
    t("training.map"),
    h(
      ".pair",
      {},
      h(
        ".controls.map-frame",
        {},
        h(".word-map", { vars: { columns: COLUMNS, lines } }, marks),
        note(t("training.map-note")),
      ),
      h(
        ".controls",
        {},
        h("p.label", {}, t("training.pairs")),
        h("ol.alike", {}, pairs.slice(0, PAIRS).map(pair)),
        note(t("training.pairs-note")),
      ),
    ),
  );
}
