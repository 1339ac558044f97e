// "Why not this one?": what kept a rival out, and which parts of the model made the gap between the two logits.

import { change } from "../actions.js";
import { operand, placesFor, printed, rounded, sum } from "../arithmetic.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { percent, say, signed, t } from "../language.js";
import { recording } from "../recorded.js";
import { state, stepRequest } from "../state.js";
import { bar, card, largestOf, note, spelled, token } from "../widgets.js";

export function askWhy(rival, scroll = false) {
  change({ rival });
  if (scroll) document.querySelector(".card.why").scrollIntoView({ block: "center" });
}

function reason({ chosen, rival, sampled, pushed_out: pushedOut }) {
  if (rival.id === chosen.id) return "why.same";
  if (rival.cut) return pushedOut ? "why.pushed-out" : "why.cut";
  if (sampled) return "why.unlucky";
  return rival.logit > chosen.logit ? "why.penalised" : "why.lower";
}

function parts({ chosen, rival, parts: all, others }) {
  const named = all.map((part) => [t(`part.${part.kind}`, part), part.value]);
  if (others.count) named.push([t("why.others", others), others.value]);
  const gap = rounded(chosen.logit - rival.logit, 2);
  const places = placesFor((shown) => shown(chosen.logit) - shown(rival.logit), gap, 2);
  const rounding = rounded(gap - sum(named.map(([, value]) => rounded(value, 2))), 2);
  const largest = largestOf(named.map(([, value]) => value)) || 1;
  const row = ([name, value, kind]) =>
    h(
      "li",
      { class: kind },
      h("span", {}, name),
      bar(-value / largest, "against"),
      bar(value / largest, "chosen"),
      h("span.figure", {}, signed(rounded(value, 2))),
    );
  const side = (candidate) =>
    h("span.side", {}, say("heads.for", { token: token(candidate.text, candidate === chosen && "chosen") }));
  return h(
    "ol.parts",
    {},
    h("li.sides", {}, side(rival), side(chosen)),
    named.map(row),
    rounding !== 0 && row([t("why.rounding"), rounding, "rounding"]),
    h(
      "li.total",
      {},
      h("span", {}, t("why.total")),
      h("span.sum", {}, `${printed(chosen.logit, places)} − ${operand(rival.logit, places)}`),
      h("span.figure", {}, signed(gap)),
    ),
  );
}

function answer(found) {
  if (found.unknown) return h("p.alert", {}, t("why.unknown"));
  const { chosen, rival, pieces } = found;
  const facts = {
    token: token(rival.text),
    chosen: token(chosen.text, "chosen"),
    rank: rival.rank,
    prob: percent(rival.prob),
    final: percent(rival.final),
    filter: rival.cut && t(rival.cut).toLowerCase(),
  };
  return [
    pieces.length > 1 && note(say("why.pieces", { count: pieces.length, pieces: pieces.map((text) => token(text)) })),
    h("p.verdict", {}, say("why.rank", facts), " ", say(reason(found), facts)),
  ];
}

export function why(step) {
  const found = need("why", { ...stepRequest(), rival: state.rival });
  const option = ({ id, text }) =>
    h("button.token", { "aria-pressed": id === found?.rival?.id, onclick: () => askWhy(id) }, spelled(text));
  const onsubmit = (event) => {
    event.preventDefault();
    askWhy(event.target.elements.word.value || null);
  };
  const question = [
    h(
      ".offers",
      {},
      step.candidates
        .filter(({ id }) => id !== step.chosen)
        .slice(0, 5)
        .map(option),
    ),
    h(
      "form.row",
      { onsubmit },
      h("input", {
        name: "word",
        maxlength: 80,
        autocomplete: "off",
        "aria-label": t("why.word"),
        placeholder: t("why.word"),
      }),
      h("button", {}, t("why.go")),
    ),
  ];
  return card(
    "why",
    t("why.title"),
    h(".pair", {}, h(".controls", {}, !recording && question, found && answer(found)), found?.parts && parts(found)),
  );
}
