// 8. The last step with numbers small enough to check on paper. They are made up; the engine still does the sums.

import { change } from "../actions.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { number, percent, say, t } from "../language.js";
import { recording } from "../recorded.js";
import { state } from "../state.js";
import { bar, card, note, token } from "../widgets.js";
import { product } from "./product.js";

const LARGEST = 1000;
let draft = null; // the cell being typed in: {row, column, text}

/** Either decimal mark will do. Null while the text is not a number. */
function parse(text) {
  const value = Number(text.replace(",", ".").replace("−", "-"));
  return text.trim() && Math.abs(value) <= LARGEST ? value : null;
}

function field(value, row, column, onfocus) {
  const typed = draft?.row === row && draft.column === column ? draft.text : null;
  const oninput = (event) => {
    draft = { row, column, text: event.target.value };
    const hand = structuredClone(state.hand);
    if (column === null) hand.vector[row] = parse(draft.text) ?? value;
    else hand.matrix[row][column] = parse(draft.text) ?? value;
    change({ hand });
  };
  const onblur = () => {
    draft = null;
    change({});
  };
  const word = state.model.hand.words[column];
  return h("input", {
    value: typed ?? number(value, Number(value.toFixed(2)) === value ? 2 : 4),
    readOnly: !!recording,
    autocomplete: "off",
    "aria-label": word ? t("hand.cell", { row, word }) : t("hand.entry", { row }),
    "aria-invalid": typed !== null && parse(typed) === null,
    oninput,
    onfocus,
    onblur,
  });
}

function view() {
  const { vector, matrix, words, text } = state.model.hand;
  const found = need("hand", { ...state.hand, sampling: state.settings.sampling });
  if (!found) return null;
  const { logits, probs, chosen, draw } = found;
  const glosses = t("hand.glosses").split(",");
  const table = product("hand", {
    ...state.hand,
    results: logits,
    labels: words,
    headings: words.map((word, index) => [word, h("small", {}, glosses[index])]),
    titles: [text, t("logit")],
    digits: 2,
    chosen,
    field,
    below: [[t("probability"), probs.map((prob, index) => [percent(prob), bar(prob, index === chosen && "chosen")])]],
  });
  const facts = { token: token(words[chosen], "chosen"), draw: number(draw ?? 0, 3), text };
  return card(
    "by-hand",
    h("span.badge", {}, t("hand.badge")),
    table,
    h(
      ".row",
      {},
      h("p.verdict", {}, say(draw === null ? "hand.argmax" : "hand.drawn", facts)),
      !recording && h("button", { onclick: () => change({ hand: { vector, matrix } }) }, t("hand.reset")),
    ),
    note(t("hand.note")),
  );
}

export const hand = { name: "hand", summary: () => t("hand.summary"), view };
