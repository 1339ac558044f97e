// 8. The last step with numbers small enough to check on paper. They are made up; the engine still does the sums.

import { change } from "../actions.js";
import { placesOf, placesOfDraw, printed } from "../arithmetic.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { percent, say, t } from "../language.js";
import { recording } from "../recorded.js";
import { state } from "../state.js";
import { bar, card, note, token } from "../widgets.js";
import { product } from "./product.js";

const LARGEST = 1000;
const PLACES = 4;
let draft = null; // the cell being typed in: {row, column, text, before}
let refused = null; // the last text that was not taken: {problem, text, before}

/** Either decimal mark will do, so "1,000" could be two numbers. Gives {value}, or the {problem} with the text. */
function parse(text) {
  const plain = text.trim().replace("−", "-");
  if (!/^[+-]?(\d+[.,]?\d*|[.,]\d+)$/.test(plain)) return { problem: "hand.not-number" };
  const foreignMark = !printed(0.5, 1).includes(plain.at(-4));
  if (foreignMark && /^[+-]?[1-9]\d{0,2}[.,]\d{3}$/.test(plain)) return { problem: "hand.ambiguous" };
  const value = Number(plain.replace(",", "."));
  return Math.abs(value) <= LARGEST && placesOf(value) <= PLACES ? { value } : { problem: "hand.range" };
}

function field(value, row, column, onfocus) {
  const typed = draft?.row === row && draft.column === column ? draft : null;
  const oninput = ({ target: { value: text } }) => {
    const before = typed?.before ?? value; // not what was read on the way, such as the 500 in 5000
    const { problem, value: read = before } = parse(text);
    draft = { row, column, text, before };
    refused = problem && { problem, text, before };
    const hand = structuredClone(state.hand);
    if (column === null) hand.vector[row] = read;
    else hand.matrix[row][column] = read;
    change({ hand });
  };
  const onblur = () => {
    draft = null;
    change({});
  };
  const word = state.model.hand.words[column];
  return h("input", {
    value: typed?.text ?? printed(value, placesOf(value)),
    readOnly: !!recording,
    autocomplete: "off",
    "aria-label": word ? t("hand.cell", { row, word }) : t("hand.entry", { row }),
    "aria-invalid": !!(typed && refused),
    oninput,
    onfocus,
    onblur,
  });
}

function refusal({ problem, text, before }) {
  const facts = { text, largest: String(LARGEST), places: PLACES, kept: printed(before, placesOf(before)) };
  return h("p.alert", { role: "alert" }, t(problem, facts), " ", t("hand.kept", facts));
}

function view() {
  const { vector, matrix, words, text } = state.model.hand;
  const found = need("hand", { ...state.hand, sampling: state.settings.sampling });
  if (!found) return null;
  const { logits, probs, final, edges, chosen, draw } = found;
  const places = placesOfDraw(draw ?? 0, edges[chosen], edges[chosen + 1]);
  const shares = (values) => values.map((share, index) => [percent(share), bar(share, index === chosen && "chosen")]);
  const stretch = (share, index) =>
    share ? `${printed(edges[index], places)} – ${printed(edges[index + 1], places)}` : "–";
  const drawn = [
    [t("final"), shares(final)],
    [t("hand.stretch"), final.map(stretch)],
  ];
  const reset = () => {
    refused = null;
    change({ hand: { vector, matrix } });
  };
  const glosses = t("hand.glosses").split(",");
  const table = product("hand", {
    ...state.hand,
    results: logits,
    labels: words,
    headings: words.map((word, index) => [word, h("small", {}, glosses[index])]),
    titles: [text, t("logit")],
    digits: 4,
    chosen,
    field,
    below: [[t("probability"), shares(probs)], ...(draw === null ? [] : drawn)],
  });
  const facts = { token: token(words[chosen], "chosen"), draw: printed(draw ?? 0, places), text };
  return card(
    "by-hand",
    h("span.badge", {}, t("hand.badge")),
    table,
    refused && refusal(refused),
    h(
      ".row",
      {},
      h("p.verdict", {}, say(draw === null ? "hand.argmax" : "hand.drawn", facts)),
      !recording && h("button", { onclick: reset }, t("hand.reset")),
    ),
    note(t("hand.note")),
  );
}

export const hand = { name: "hand", summary: () => t("hand.summary"), view };
