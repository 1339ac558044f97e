// 4. The last hidden state times the head gives a score for every token.

import { floats } from "../api.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { number, percent, t } from "../language.js";
import { pass, state, update } from "../state.js";
import { card, more, note, plain, scale, segmented, strip, token } from "../widgets.js";
import { product } from "./product.js";

const opened = { layer: 0, matrix: "W_Q" };

function strips({ hidden: text, rows }) {
  const hidden = floats(text);
  const row = ({ text: spelling, weights: packed, logit }) => {
    const weights = floats(packed);
    const term = (i) =>
      `[${i}]  ${number(hidden[i], 3)} × ${number(weights[i], 3)} = ${number(hidden[i] * weights[i], 3)}`;
    return h("li", {}, token(spelling), strip(weights, plain(spelling), term), h("span.figure", {}, number(logit, 2)));
  };
  const { vocabulary, width, logit_scale: factor } = state.model;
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
        factor !== 1 && t("scores.scaled", { factor: number(factor, 4) }),
      ),
    ),
    note(scale(t("negative"), t("positive"), "diverging")),
  );
}

function cells({ hidden, rows, products }) {
  const words = rows.toSorted((a, b) => a.id - b.id);
  const vector = [...floats(hidden)];
  const head = product("head", {
    vector,
    matrix: vector.map((_, index) => words.map(({ weights }) => floats(weights)[index])),
    results: words.map(({ logit }) => logit),
    labels: words.map(({ text }) => text.trim()),
    titles: [t("scores.hidden"), t("logit")],
    digits: 4,
    chosen: rows[0].id,
  });
  const block = products[opened.layer];
  const { vector: input, matrix, results } = block[opened.matrix];
  const choose = (key) => (value) => {
    opened[key] = value;
    update();
  };
  const inner = card(
    "inner",
    t("scores.inner"),
    h(
      ".row",
      {},
      segmented(
        t("block"),
        opened.layer,
        products.map((_, layer) => [layer, `${t("block")} ${layer}`]),
        choose("layer"),
      ),
      segmented(
        t("scores.matrix"),
        opened.matrix,
        Object.keys(block).map((name) => [name, name]),
        choose("matrix"),
      ),
    ),
    note(t(`matrix.${opened.matrix}`)),
    product("inner", {
      vector: input,
      matrix,
      results,
      labels: results.map((_, i) => `[${i}]`),
      titles: [t("scores.in"), t("scores.out")],
      digits: 3,
    }),
  );
  return [card("head-cells", null, head), inner];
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

function view() {
  const inside = need("inside", pass());
  return [inside && (inside.products ? cells(inside) : strips(inside)), tying(), more("scores.more")];
}

export const scores = { name: "scores", summary: () => t("scores.summary", { count: state.model.vocabulary }), view };
