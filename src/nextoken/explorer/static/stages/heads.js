// Every head, tinted by what it adds to the winner's lead. A click switches it off.

import { change, setOff } from "../actions.js";
import { h } from "../dom.js";
import { percent, say, signed, t } from "../language.js";
import { recording } from "../recorded.js";
import { state } from "../state.js";
import { plain } from "../text.js";
import { card, largestOf, meter, note, roving, scale, tint, token } from "../widgets.js";

const SHOWN = 5;

function grid({ pushes, rows: [best] }) {
  const { layers } = state.model;
  const { off } = state.settings;
  const largest = largestOf(pushes.flat());
  const tallest = Math.max(...layers.map((layer) => layer.heads));

  const cell = (layer, head) => {
    if (head >= layers[layer].heads) return h("span.absent", { tabindex: -1, tip: t(`mixer.${layers[layer].kind}`) });
    const others = off.filter((pair) => pair[0] !== layer || pair[1] !== head);
    const isOff = others.length < off.length;
    const push = pushes[layer][head];
    const name = t("head.name", { layer, head });
    const onclick = () => {
      if (!recording) setOff(isOff ? others : [...off, [layer, head]]);
      change({ layer, head });
    };
    return h("button", {
      ...tint(-Math.sign(push) * Math.abs(push) ** 0.7, largest ** 0.7),
      "aria-label": name,
      "aria-pressed": isOff,
      tabindex: layer === state.layer && head === state.head ? 0 : -1,
      tip: isOff ? t("heads.off", { name }) : t("heads.push", { name, push: signed(push), token: plain(best.text) }),
      onclick,
    });
  };
  const tick = (index, count) => h("span.tick", {}, (count <= 12 || index % 5 === 0) && index);
  const row = (_, head) => [tick(head, tallest), layers.map((_, layer) => cell(layer, head))];
  return h(
    ".scroller",
    {},
    h(
      ".head-grid",
      { ...roving(t("heads.title"), layers.length), vars: { columns: layers.length } },
      Array.from({ length: tallest }, row),
      h("span"),
      layers.map((_, layer) => tick(layer, layers.length)),
    ),
  );
}

function prediction(step) {
  const count = state.settings.off.length;
  const shown = step.candidates
    .toSorted((a, b) => Math.max(b.prob, b.intact) - Math.max(a.prob, a.intact))
    .slice(0, SHOWN);
  const row = ({ text, prob, intact }) =>
    h(
      "li",
      {},
      token(text),
      meter([count > 0 && h("s", {}, percent(intact)), percent(prob)], prob, null, count ? intact : undefined),
    );
  return h(
    ".moved",
    { class: count > 0 && "compared" },
    h("p.label", {}, count ? t("heads.count", { count }) : t("heads.all-on")),
    h("ol.ranking", {}, shown.toSorted((a, b) => b.prob - a.prob).map(row)),
    count > 0 && !recording && h("button", { onclick: () => setOff([]) }, t("heads.restore")),
  );
}

export function heads(step, inside) {
  const [best, second] = inside.rows;
  const legend = scale(
    say("heads.for", { token: token(second.text, second.id === step.chosen && "chosen") }),
    say("heads.for", { token: token(best.text, best.id === step.chosen && "chosen") }),
    "diverging turned",
  );
  return card(
    "heads",
    t(recording ? "heads.title-saved" : "heads.title"),
    note(t("heads.note"), " ", !recording && t("heads.click")),
    h(".pair.wide-first", {}, h("", {}, grid(inside), note(legend)), prediction(step)),
  );
}
