// 6. Append and repeat: the text so far, and the tree of every branch taken.

import { canTake, change, sentenceEnded, stopped, take, visit } from "../actions.js";
import { h } from "../dom.js";
import { percent, say, t } from "../language.js";
import { recording } from "../recorded.js";
import { alike, base, childrenOf, lineTo, ROOT, state } from "../state.js";
import { running, visible } from "../text.js";
import { card, describe, generated, MARKS, more, note, roving, scale, showEnd, spelled, token } from "../widgets.js";
import { why } from "./why.js";

const TAIL = 60; // tokens of the prompt before the reply

function passage(step) {
  const { tokens } = state.prompt;
  const line = lineTo(state.at);
  const given = running(tokens.slice(-TAIL));
  const words = line.map((index) => {
    const { facts } = state.nodes[index];
    return generated(facts, visible(facts.text), () => visit(index));
  });
  const split = line.some((index) => /\\x[89a-f]/.test(state.nodes[index].facts.text));
  const deciders = Object.entries(MARKS).map(([who, mark]) =>
    h("span", {}, who === "model" ? t("loop.unmarked") : mark, " ", t(`by.${who}`)),
  );
  const offer = ({ id, text, prob }) =>
    h(
      "button.token",
      { class: id === step.chosen && "chosen", disabled: !canTake(id), onclick: take(id) },
      spelled(text),
      h("small", {}, percent(prob)),
    );
  return card(
    "story",
    null,
    h(
      "p.passage.large",
      { paint: [showEnd, state.at] },
      h("span.given", {}, tokens.length > TAIL && "… ", given.join("")),
      words,
    ),
    split && note(t("loop.reads", { text: step.reply })),
    h(
      "p.aside.stop-reason",
      { role: "status" },
      stopped() ? t(`stop.${stopped()}`, state.model.limits) : sentenceEnded() && t("loop.paused"),
    ),
    h(
      ".offers",
      {},
      h("span.label", {}, t(stopped() === "end token" ? "loop.instead" : "loop.next")),
      step.candidates.slice(0, 6).map(offer),
    ),
    h(
      "p.note.legend",
      {},
      scale(t("unlikely"), t("likely"), "soft"),
      h("span.deciders", {}, t("loop.decided"), deciders),
    ),
  );
}

function keepInView(scroller) {
  const [box, node] = [scroller, scroller.querySelector("[aria-current]")].map((one) => one.getBoundingClientRect());
  scroller.scrollLeft += Math.min(node.right - box.left - 0.8 * box.width, node.left - box.left);
}

/** The tokens from this step that were chosen with other settings than those on show, and a way back to each. */
function otherSettings() {
  const offer = (settings, label) =>
    !alike(settings, state.settings) && h("button", { onclick: () => change({ settings }) }, label);
  const children = childrenOf(base()).map((child) => state.nodes[child]);
  return h(
    ".offers.other-settings",
    {},
    children.map(({ settings, facts }) => offer(settings, say("loop.settings-of", { token: token(facts.text) }))),
    recording && offer(recording.run.settings, t("loop.settings-saved")),
  );
}

function tree() {
  const { nodes, at } = state;
  const children = Map.groupBy(nodes.keys(), (index) => nodes[index].parent);
  const line = new Set([ROOT, ...lineTo(at)]);

  const button = (index) => {
    const facts = nodes[index]?.facts;
    const props = {
      "aria-current": index === at ? "true" : null,
      tabindex: index === at ? 0 : -1,
      onclick: () => visit(index),
    };
    if (!facts) return h("button.node.taken", props, t("loop.prompt"));
    return h(
      "button.node.likely",
      { ...props, class: line.has(index) && "taken", vars: { prob: facts.prob }, tip: describe(facts) },
      h("span.spelling", {}, spelled(facts.text)),
      h("small", {}, `${percent(facts.prob, 0)} · ${t(`by.${facts.decided}`)}`),
    );
  };
  const branch = (first) => {
    const run = [first];
    while (children.get(run.at(-1))?.length === 1) run.push(children.get(run.at(-1))[0]);
    const forks = children.get(run.at(-1));
    return h(".branch", {}, run.map(button), forks && h(".forks", {}, forks.map(branch)));
  };
  const scroller = h(".scroller", { ...roving(t("loop.tree")), paint: [keepInView, at] }, branch(ROOT));
  return card(
    "tree",
    t("loop.tree"),
    scroller,
    otherSettings(),
    note(t(nodes.length ? "loop.tree-note" : "loop.tree-empty")),
  );
}

export const loop = {
  name: "loop",
  summary: () => t("loop.summary", { count: lineTo(state.at).length }),
  view: (step) => [passage(step), tree(), why(step), more("loop.more")],
};
