// 2. One token becomes a vector.

import { change } from "../actions.js";
import { floats } from "../api.js";
import { placesFor, printed } from "../arithmetic.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { number, say, t } from "../language.js";
import { state, tokens } from "../state.js";
import { card, largestOf, meter, more, note, scale, strip, tint, token } from "../widgets.js";
import { selectedPosition } from "./prompt.js";

const SHOWN = 8;
const DIGITS = 3;

function vector(name, label, text, places = DIGITS) {
  const values = floats(text);
  const first = [...values.subarray(0, SHOWN)];
  const whole = values.length <= SHOWN;
  const cell = (value) => h("span", whole ? tint(value, 1.5 * largestOf(first)) : {}, printed(value, places));
  return h(
    ".vector",
    { class: name },
    h("p.label", {}, label),
    !whole && strip(values, t("vectors.summary", { count: values.length })),
    h(
      "p.numbers",
      { class: whole && "whole" },
      first.map(cell),
      !whole && h("span.etc", {}, t("vectors.etc", { count: values.length - SHOWN })),
    ),
  );
}

/** The places at which the two vectors, as printed, add up to their sum. */
function placesToAdd(seen) {
  const [embedding, place, total] = [seen.embedding, seen.place, seen.sum].map((text) => [
    ...floats(text).subarray(0, SHOWN),
  ]);
  return placesFor((shown) => embedding.map((value, index) => shown(value) + shown(place[index])), total, DIGITS);
}

function picker(position, count) {
  const move = (by, name) =>
    h("button.icon", {
      class: name,
      "aria-label": t(`vectors.${name}`),
      disabled: position + by < 0 || position + by >= count,
      onclick: () => change({ position: position + by }),
    });
  return h("span.picker", {}, move(-1, "earlier"), move(1, "later"));
}

function neighbours({ neighbours: nearest }) {
  const row = ({ text, similarity }) => h("li", {}, token(text), meter(number(similarity, 2), similarity));
  return card("neighbours", t("vectors.near"), h("ol.ranking", {}, nearest.map(row)), note(t("vectors.near-note")));
}

function view() {
  const all = tokens();
  const position = selectedPosition(all.length);
  const seen = need("token", { id: all[position].id, position });
  const stepper = picker(position, all.length);
  if (!seen) return seen === null && card("embedding", stepper, note(t("not-saved")));
  const facts = { token: token(seen.text, "large"), id: String(seen.id), position: seen.position };
  const places = seen.place ? placesToAdd(seen) : DIGITS;
  const embedding = card(
    "embedding",
    [h("span", {}, say("vectors.which", facts)), stepper],
    vector(seen.place ? "embedded" : "embedded alone", t("vectors.embedding", facts), seen.embedding, places),
    seen.place && vector("placed", t(`vectors.${state.model.positions}`, facts), seen.place, places),
    seen.place && vector("summed", t("vectors.sum"), seen.sum),
    note(scale(t("negative"), t("positive"), "diverging")),
    !seen.place && h("p.aside", {}, t(`vectors.${state.model.positions ?? "unplaced"}`, facts)),
  );
  return [h(".pair.wide-first", {}, embedding, neighbours(seen)), more("vectors.more")];
}

export const vectors = { name: "vectors", summary: () => t("vectors.summary", { count: state.model.width }), view };
