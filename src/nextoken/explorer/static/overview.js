// The whole path in one picture, for the last few tokens. Each heading leads to its stage.

import { floats } from "./api.js";
import { need } from "./data.js";
import { h } from "./dom.js";
import { number, percent, t } from "./language.js";
import { reveal } from "./stages/index.js";
import { pass } from "./state.js";
import { plain } from "./text.js";
import { headsOff, meter, strip, tint, token } from "./widgets.js";

const RIVALS = 6; // shown beside the chosen token

function lane(name, stage, ...content) {
  const heading = h("button", { onclick: () => reveal(name) }, h("b", {}, stage), t(`${name}.name`));
  return h(
    ".lane",
    { class: `lane-${name}` },
    heading,
    h(".lane-body", {}, content),
    h("p", {}, t(`overview.${name}`)),
  );
}

function changes({ after, changes: sizes }) {
  const cell = (size, layer) => {
    const tip = t("overview.change", { layer, token: plain(after), size: number(size, 2) });
    return h("span", { ...tint(size, 0.5), tip });
  };
  return h(".changes", {}, sizes.map(cell));
}

export function overview(step) {
  const inside = step && need("inside", pass());
  if (!inside) return h(".card.overview");
  const { guesses: rows, hidden } = inside;
  const passedOver = step.candidates.filter(({ id }) => id !== step.chosen).slice(RIVALS);
  const shown = step.candidates.filter((one) => !passedOver.includes(one));
  const candidate = ({ id, text, prob }) => {
    const kind = id === step.chosen && "chosen";
    return h(".candidate", {}, token(text, kind), meter(percent(prob, 0), prob, kind));
  };
  const read = rows.map(({ after }) => h("", {}, token(after)));
  const vectors = rows.map(({ after, embedding }) => strip(floats(embedding), plain(after)));
  return h(
    ".card.overview",
    { role: "group", "aria-label": t("path") },
    lane("prompt", 1, read),
    lane("vectors", 2, vectors),
    lane("blocks", 3, rows.map(changes)),
    lane("scores", 4, h("p.note", {}, t("scores.hidden")), strip(floats(hidden), t("scores.hidden"))),
    lane("choice", 5, shown.map(candidate)),
    headsOff("p"),
  );
}
