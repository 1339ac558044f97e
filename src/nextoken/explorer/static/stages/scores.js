// 4. The last hidden state times the head gives a score for every token.

import { floats } from "../api.js";
import { placesOf, times } from "../arithmetic.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { number, percent, t } from "../language.js";
import { pass, state } from "../state.js";
import { plain } from "../text.js";
import { card, more, note, scale, strip, token } from "../widgets.js";
import { product } from "./product.js";
import { toyBlocks } from "./toy.js";

function strips({ hidden: text, rows }) {
  const hidden = floats(text);
  const row = ({ text: spelling, weights: packed, logit }) => {
    const weights = floats(packed);
    const term = (i) => `[${i}]  ${times([hidden[i], 4], [weights[i], 4], 4)}`;
    return h("li", {}, token(spelling), strip(weights, plain(spelling), term), h("span.figure", {}, number(logit, 2)));
  };
  const { vocabulary, width, logit_scale: factor, logit_cap: cap } = state.model;
  return card(
    "head-rows",
    null,
    h(".line", {}, h("span.label", {}, t("scores.hidden")), strip(hidden, t("scores.hidden")), h("span")),
    h(
      ".line.between",
      {},
      h("span.sign", {}, "×"),
      h("span.label", {}, t("scores.rows", { width })),
      h("span.label", {}, t("logit")),
    ),
    h("ol", {}, rows.map(row)),
    h(
      ".line",
      {},
      h("span"),
      note(
        t("scores.rest", { count: vocabulary - rows.length }),
        " ",
        factor !== 1 && t("scores.scaled", { factor: number(factor, placesOf(factor, 0)) }),
        " ",
        cap && t("scores.capped", { cap: number(cap, placesOf(cap, 0)) }),
      ),
    ),
    note(scale(t("negative"), t("positive"), "diverging")),
  );
}

function cells({ hidden, rows, blocks }, step) {
  const words = rows.toSorted((a, b) => a.id - b.id);
  const vector = [...floats(hidden)];
  const head = product("head", {
    vector,
    matrix: vector.map((_, index) => words.map(({ weights }) => floats(weights)[index])),
    results: words.map(({ logit }) => logit),
    labels: words.map(({ text }) => text.trim()),
    titles: [t("scores.hidden"), t("logit")],
    digits: 4,
    chosen: step.chosen,
  });
  return [card("head-cells", null, head), toyBlocks(blocks)];
}

function tying() {
  const { tied, rows, width, parameters } = state.model;
  const size = rows * width;
  const share = size / (tied ? parameters + size : parameters);
  return h(
    "p.aside.tying",
    {},
    t(tied ? "scores.tied" : "scores.untied", { rows, width, size, share: percent(share, 0) }),
  );
}

function view(step) {
  const inside = need("inside", pass());
  return [inside && (inside.blocks ? cells(inside, step) : strips(inside)), tying(), more("scores.more")];
}

export const scores = { name: "scores", summary: () => t("scores.summary", { count: state.model.vocabulary }), view };
