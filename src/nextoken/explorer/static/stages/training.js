// 9. Where the weights come from. The engine trains a copy of the toy; the page keeps only how many steps it has had.

import { change, inTurn, repeat } from "../actions.js";
import { ask } from "../api.js";
import { equals, operand, placesFor, placesOf, printed, rounded } from "../arithmetic.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { explain, language, number, percent, say, t } from "../language.js";
import { recording } from "../recorded.js";
import { state } from "../state.js";
import { visible } from "../text.js";
import { card, meter, more, note, partAt, playButton, roving, segmented, tint, token } from "../widgets.js";
import { wordMap } from "./word-map.js";

const PLAY_MS = 40;
const BARS = 6;
const DIGITS = 4;

const reached = new Map(); // the steps of each text and rate, which come back with them

const current = () => state.training ?? state.model.training[language()];

function edit(changes) {
  const keyOf = ({ text, rate }) => `${rate} ${text}`;
  const edited = { ...current(), ...changes };
  if (current().steps) reached.set(keyOf(current()), current().steps);
  change({ training: { ...edited, steps: reached.get(keyOf(edited)) ?? 0 }, playing: false });
}

/** The count moves only once the engine has made the step. Gives whether another can follow. */
async function train() {
  const finished = () => current().steps >= state.model.limits.steps;
  await inTurn(async () => {
    if (finished()) return;
    const before = current();
    const training = { ...before, steps: before.steps + 1 };
    await ask("train", training);
    if (current() === before) change({ training });
  });
  return !finished();
}

function editor(problem) {
  const { text, rate, steps } = current();
  const { rates, limits } = state.model;
  const options = rates.map((value) => [value, number(value, placesOf(value, 0))]);
  const blocked = !!problem || steps >= limits.steps;
  const reset = () => {
    reached.clear();
    change({ training: { ...current(), steps: 0 }, playing: false });
  };
  const buttons = h(
    ".row.trainer",
    {},
    h("button.train", { disabled: blocked, onclick: train }, t("training.step")),
    playButton("training", blocked, () => repeat("training", PLAY_MS, train)),
    h("button", { onclick: reset }, t("training.reset")),
  );
  return h(
    ".controls",
    {},
    h(
      "label.field",
      {},
      h("span.label", {}, t("training.sentences")),
      h("textarea", {
        name: "sentences",
        rows: 4,
        value: text,
        readOnly: !!recording,
        spellcheck: false,
        autocapitalize: "off",
        "aria-invalid": !!problem,
        oninput: (event) => edit({ text: event.target.value }),
      }),
    ),
    problem && h("p.alert", { role: "alert" }, explain(problem)),
    h(
      ".row",
      {},
      h("span.label", {}, t("training.rate")),
      segmented(t("training.rate"), rate, options, (value) => edit({ rate: value }), !!recording),
    ),
    !recording && buttons,
    note(t(recording ? "lesson.saved" : steps >= limits.steps ? "training.limit" : "training.words", limits)),
  );
}

function curve({ losses }) {
  const top = Math.max(...losses);
  const room = Math.max(losses.length, 40); // so that the first steps are not stretched over the whole width
  const corners = losses.flatMap((loss, index) =>
    [index, index + 1].map((x) => `${(100 * x) / room}% ${100 - (100 * loss) / top}%`),
  );
  const outline = `polygon(0 100%, ${corners}, ${(100 * losses.length) / room}% 100%)`;
  const at = (count) => t("training.curve", { count, loss: number(losses[count], 3) });
  const tip = (event) => at(Math.min(partAt(event, room), losses.length - 1));
  return h(
    ".loss",
    {},
    h("h3", {}, at(losses.length - 1)),
    h(".curve", { role: "img", "aria-label": at(losses.length - 1), tip, vars: { outline } }),
    note(t("training.curve-note", { loss: number(losses[0], 3) })),
  );
}

/** Each word after a sentence's first, with the words before it and the model's guess from them. */
function guessesOf({ sentences }) {
  return sentences.flatMap(({ ids, probs }, line) =>
    probs.map((row, index) => ({ line, before: ids.slice(0, index + 1), right: ids[index + 1], probs: row })),
  );
}

function prediction({ words, sentences }, guesses, shown) {
  const { before, right, probs } = shown;
  const question = (guess) =>
    h(
      "button.token.likely",
      {
        "aria-pressed": guess === shown,
        tabindex: guess === shown ? 0 : -1,
        vars: { prob: guess.probs[guess.right].toFixed(2) },
        onclick: () => change({ guess: guesses.indexOf(guess) }),
      },
      visible(words[guess.right]),
    );
  const sentence = ({ ids }, line) =>
    h(".offers", {}, token(words[ids[0]], "given"), guesses.filter((guess) => guess.line === line).map(question));
  const others = [...probs.keys()].filter((id) => id !== right).sort((a, b) => probs[b] - probs[a]);
  const listed = [right, ...others.slice(0, BARS - 1)].sort((a, b) => probs[b] - probs[a]);
  const row = (id) => {
    const kind = id === right && "chosen";
    return h("li", {}, token(words[id], kind), meter(percent(probs[id]), probs[id], kind));
  };
  const places = placesFor((kept) => -Math.log(kept(probs[right])), -Math.log(probs[right]), 2);
  const prob = rounded(probs[right], places) || 10 ** -places;
  const sum = h("span.sum", {}, `−ln ${printed(prob, places)} ≈ ${printed(Math.abs(Math.log(prob)), 2)}`);
  return card(
    "prediction",
    t("training.predict"),
    note(t("training.pick")),
    h(".questions", roving(t("training.pick")), sentences.map(sentence)),
    h("p.label", {}, t("training.after", { text: visible(before.map((id) => words[id]).join(" ")) })),
    h("ol.ranking", {}, listed.map(row)),
    h("p.verdict", {}, say("training.loss", { token: token(words[right], "chosen"), sum })),
  );
}

function movement({ words, head, rate }, { right }) {
  const [weights, gradients] = [head.weights[right], head.gradients[right]];
  const moved = (kept) => weights.map((weight, index) => kept(weight) - rate * kept(gradients[index]));
  const exact = moved((value) => value);
  const places = placesFor(moved, exact, DIGITS);
  const ratePlaces = placesOf(rate, 0);
  const largest = Math.max(...gradients.map(Math.abs));
  const line = (result, index) =>
    h(
      "li",
      {},
      h("span", {}, printed(weights[index], places)),
      h("span", {}, ` − ${printed(rate, ratePlaces)} × `),
      h("span", tint(gradients[index], 1.5 * largest), operand(gradients[index], places)),
      h("span", {}, equals(result, places + ratePlaces, DIGITS)),
      h("b", {}, printed(result, DIGITS)),
    );
  return card(
    "movement",
    t("training.move"),
    note(t("training.move-note")),
    h("p", {}, say("training.head", { token: token(words[right], "chosen") })),
    h("p.label", {}, t("training.formula")),
    h("ol.moves", {}, moved((value) => rounded(value, places)).map(line)),
  );
}

function results(found) {
  const guesses = guessesOf(found);
  const shown = guesses[state.guess] ?? guesses[1] ?? guesses[0]; // in the examples, the second has one right answer
  return [h(".pair", {}, prediction(found, guesses, shown), movement(found, shown)), wordMap(found)];
}

function view() {
  const answer = need("train", current());
  const found = !answer?.problem && answer;
  return [
    card("lesson", null, h(".pair", {}, editor(answer?.problem), found && curve(found))),
    found && results(found),
    more("training.more"),
  ];
}

export const training = {
  name: "training",
  alone: true,
  summary: () => t("training.summary", { count: current().steps }),
  view,
};
