// 1. Text becomes tokens and ids.

import { change, type } from "../actions.js";
import { h } from "../dom.js";
import { explain, t } from "../language.js";
import { recording } from "../recorded.js";
import { state, textKey, tokens } from "../state.js";
import { card, more, note, roving, segmented, showEnd, spelled } from "../widgets.js";

export const selectedPosition = (count) => Math.min(state.position ?? count, count - 1);

function editor() {
  const { model, text, chat, refusal } = state;
  const modes = [
    [false, t("prompt.raw")],
    [true, t("prompt.chat"), !model.chat],
  ];
  const example = (typed) =>
    h("button.pill", { "aria-pressed": typed.text === text, onclick: () => type(typed, 0) }, typed.text);
  return card(
    "editor",
    null,
    h("textarea", {
      rows: 2,
      value: text,
      readOnly: !!recording,
      spellcheck: false,
      "aria-label": t("prompt.label"),
      "aria-invalid": !!refusal,
      oninput: (event) => type({ text: event.target.value }),
    }),
    refusal && h("p.alert.refusal", { role: "alert" }, explain(refusal)),
    h(
      ".row",
      {},
      segmented(t("prompt.mode"), chat, modes, (value) => type({ chat: value }, 0), !!recording),
      !recording && h(".examples", {}, h("span.label", {}, t("prompt.try")), model.examples.map(example)),
    ),
    note(model.words ? t("prompt.words", { words: model.words.join(" ") }) : t(modeNote())),
  );
}

function modeNote() {
  if (state.prompt?.tokens.at(-1).text === " ") return "prompt.space";
  if (!state.model.chat) return "prompt.no-template";
  return state.chat ? "prompt.chat-note" : "prompt.raw-note";
}

function chips() {
  const all = tokens();
  const selected = selectedPosition(all.length);
  const chip = ({ id, text, special }, position) =>
    h(
      "button.chip",
      {
        class: [special && "special", position >= state.prompt.tokens.length && "made"],
        "aria-pressed": position === selected,
        tabindex: position === selected ? 0 : -1,
        onclick: () => change({ position }),
      },
      h("span.spelling", {}, spelled(text)),
      h("span.id", {}, id),
    );
  return card(
    "tokens",
    t("prompt.count", { count: all.length }),
    h(
      ".chips",
      { ...roving(t("prompt.name")), class: all.length > 24 && "many", paint: [showEnd, all.length] },
      all.map(chip),
    ),
    note(t("prompt.hint")),
  );
}

/** Whether the tokens are those of an earlier text, since what is typed could not be read. */
const outdated = () => (state.refusal || state.failure) && textKey(state.prompt) !== textKey(state);

export const prompt = {
  name: "prompt",
  alone: true,
  summary: () => !outdated() && t("prompt.count", { count: tokens().length }),
  view: () => [editor(), state.prompt && !outdated() && chips(), more("prompt.more")],
};
