// 3. The blocks: attention, switching heads off, the logit lens, and why only the last position predicts.

import { need } from "../data.js";
import { h } from "../dom.js";
import { percent, say, t } from "../language.js";
import { pass, state } from "../state.js";
import { plain } from "../text.js";
import { bar, card, more, note, spelled, token } from "../widgets.js";
import { attention } from "./attention.js";
import { chosenOf } from "./choice.js";
import { heads } from "./heads.js";

function lens({ lens: layers, rows: [best] }, step) {
  const cell = ({ id, text, prob, winner }, layer) =>
    h(
      "li",
      {
        class: id === best.id && "agrees",
        tip: t("lens.tip", {
          layer,
          token: plain(text),
          prob: percent(prob),
          best: plain(best.text),
          winner: percent(winner),
        }),
      },
      h("span.layer", {}, layer),
      h("span.figure", {}, percent(prob, 0)),
      h("span.spelling", {}, spelled(text)),
      bar(prob, id === best.id && "chosen"),
    );
  return card(
    "lens",
    t("lens.title"),
    note(say("lens.note", { token: token(best.text, best.id === step.chosen && "chosen") })),
    h("ol", {}, layers.map(cell)),
  );
}

function guesses({ guesses: all }, step) {
  const chosen = chosenOf(step);
  const favourite = all.at(-1);
  const overruled = favourite.id !== chosen.id;
  const column = ({ after, text, prob }, index) => {
    const last = index === all.length - 1;
    return h(
      "li",
      { class: last && "used" },
      token(after),
      h("span.arrow", { "aria-hidden": true }, "↓"),
      token(text, last && !overruled ? "chosen" : "unused"),
      h("span.figure", {}, percent(prob, 0)),
    );
  };
  const facts = {
    favourite: token(favourite.text),
    token: token(chosen.text, "chosen"),
    who: t(`by.${chosen.decided}`),
  };
  return card(
    "guesses",
    t("last.title"),
    note(t("last.note")),
    h("ol", {}, all.map(column)),
    overruled && h("p.verdict", {}, say("last.overruled", facts)),
  );
}

function view(step) {
  const inside = need("inside", pass());
  const { layers, layout } = state.model;
  const without = layers.filter((layer) => !layer.heads).length;
  return [
    attention(),
    inside && [heads(step, inside), lens(inside, step), guesses(inside, step)],
    more(
      "blocks.more",
      h("p", {}, t(`layout.${layout}`)),
      without > 0 && h("p", {}, t("blocks.without", { count: without })),
    ),
  ];
}

function summary() {
  const off = state.settings.off.length;
  return off ? t("heads.count", { count: off }) : t("blocks.summary", { count: state.model.layers.length });
}

export const blocks = { name: "blocks", summary, view };
