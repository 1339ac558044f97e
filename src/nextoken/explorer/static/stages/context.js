// 10. What context changes: one question with a note and without, and the note's words left out one at a time.

import { change } from "../actions.js";
import { ask } from "../api.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { explain, percent, say, t } from "../language.js";
import { recording } from "../recorded.js";
import { state } from "../state.js";
import { visible } from "../text.js";
import { card, meter, more, note, roving, scale, spelled, tint, token } from "../widgets.js";

const MATTERS = 0.1; // the share of a token's probability that a word must account for, to be named

const current = () => state.context ?? state.model.context_example;

const indexOfLargest = (values) => values.indexOf(Math.max(...values));

function editor(problem, waiting) {
  const field = (name, rows) =>
    h(
      "label.field",
      {},
      h("span.label", {}, t(`context.${name}`)),
      h("textarea", {
        name,
        rows,
        value: current()[name],
        readOnly: !!recording,
        oninput: ({ target }) => change({ context: { ...current(), [name]: target.value, asked: false } }),
      }),
    );
  const onclick = () => change({ context: { ...current(), asked: true }, answer: null });
  const { taught } = state.model;
  return card(
    "lesson",
    null,
    h(".pair", {}, field("note", 2), field("question", 2)),
    problem && h("p.alert", { role: "alert" }, explain(problem)),
    h(
      ".row",
      {},
      !recording && h("button.train", { onclick }, t(waiting ? "context.asking" : "context.ask")),
      note(t(recording ? "lesson.saved" : "context.how")),
    ),
    taught && [note(t("context.toy", taught)), h("p.note.verbatim", {}, taught.sentences.join("\n"))],
  );
}

function reply(name, { text, cut, prompt }) {
  return card(
    `reply ${name}`,
    t(`context.${name}`),
    text ? h("p.said", { dir: "auto" }, text, cut && "…") : note(t("context.silent")),
    h("details", {}, h("summary", {}, t("context.read")), h("p.note.verbatim", {}, prompt)),
  );
}

function gains(tokens, shown) {
  const button = (one, index) =>
    h(
      "button.token",
      {
        ...tint(one.with - one.without, 1.3),
        "aria-pressed": index === shown,
        tabindex: index === shown ? 0 : -1,
        onclick: () => change({ answer: index }),
      },
      spelled(one.text),
    );
  const row = (name) =>
    h(
      "li",
      {},
      t(`context.${name}`),
      meter(percent(tokens[shown][name]), tokens[shown][name], name === "without" && "neutral"),
    );
  return card(
    "gains",
    t("context.tokens"),
    note(t("context.tokens-note")),
    h(".offers", roving(t("context.tokens")), tokens.map(button)),
    note(scale(t("context.less"), t("context.likelier"), "diverging")),
    h("p", {}, token(tokens[shown].text, "chosen")),
    h("ol.ranking", {}, ["without", "with"].map(row)),
  );
}

function clues({ tokens, words }, shown) {
  const { text, with: whole } = tokens[shown];
  const losses = words.map(({ probs }) => 1 - probs[shown] / whole);
  const most = indexOfLargest(losses);
  const word = (one, index) =>
    h(
      "span.clue",
      tint(losses[index], 1.3),
      h("bdi", {}, visible(one.text)),
      h("small", {}, percent(one.probs[shown])),
    );
  return card(
    "clues",
    t("context.words"),
    note(say("context.words-note", { token: token(text, "chosen"), prob: percent(whole) })),
    h(".offers", {}, words.map(word)),
    h(
      "p.verdict",
      {},
      losses[most] < MATTERS ? t("context.none") : say("context.most", { word: token(words[most].text) }),
    ),
  );
}

function results(found) {
  const { tokens } = found;
  // At first, the token that the note multiplied most.
  const shown = state.answer in tokens ? state.answer : indexOfLargest(tokens.map((one) => one.with / one.without));
  return [
    h(".pair", {}, reply("without", found.without), reply("with", found.with)),
    found.with.text && h(".pair", {}, gains(tokens, shown), clues(found, shown)),
  ];
}

function view() {
  const request = current();
  const latest =
    request.asked && need("context", request, async () => ({ ...(await ask("context", request)), request }));
  const found = latest && ["note", "question"].every((name) => latest.request[name] === request[name]) && latest;
  return [
    editor(found?.problem, request.asked && !found && !state.failure),
    found && !found.problem && results(found),
    more("context.more"),
  ];
}

export const context = { name: "context", alone: true, summary: () => t("context.summary"), view };
