// Small parts that several stages use.

import { h } from "./dom.js";
import { number, percent, say, t } from "./language.js";
import { paintVector, theme } from "./paint.js";
import { state } from "./state.js";
import { visible } from "./text.js";

/** A token's text, with a faint dot for each space. */
export function spelled(text) {
  const pieces = visible(text).split(/( +)/).filter(Boolean);
  return pieces.map((piece) => (piece[0] === " " ? h("span.space", {}, "·".repeat(piece.length)) : piece));
}

export const token = (text, kind) => h("span.token", { class: kind }, spelled(text));

/** `ghost` outlines another share, for comparison. */
export function bar(share, kind, ghost) {
  const part = (name, size) => h(`span.${name}`, { vars: { share: Math.min(Math.max(size, 0), 1) } });
  return h(
    "span.bar",
    { class: kind, "aria-hidden": true },
    ghost !== undefined && part("ghost", ghost),
    part("fill", share),
  );
}

export const meter = (label, ...drawn) => h("span.meter", {}, bar(...drawn), h("span.figure", {}, label));

export function segmented(label, current, options, choose, disabled = false) {
  const button = ([value, text, off]) =>
    h("button", { "aria-pressed": value === current, disabled: disabled || !!off, onclick: () => choose(value) }, text);
  return h(".segmented", { role: "group", "aria-label": label }, options.map(button));
}

export function playButton(what, disabled, onclick) {
  const name = state.playing === what ? "pause" : "play";
  return h("button.icon", { class: name, "aria-label": t(name), tip: t(name), disabled, onclick });
}

export function card(name, title, ...content) {
  return h(".card", { class: name }, title && h("h3", {}, title), content);
}

export const note = (...content) => h("p.note", {}, content);

/** Which heads are off, wherever numbers that depend on them are shown. */
export function headsOff(selector) {
  const { off } = state.settings;
  const tip = off.map(([layer, head]) => t("heads.off", { name: t("head.name", { layer, head }) })).join(" · ");
  return off.length > 0 && h(selector, { class: "heads-off", tip }, t("heads.count", { count: off.length }));
}

export function more(key, ...content) {
  return h("details", {}, h("summary", {}, t(`${key}.ask`)), h("p", {}, say(`${key}.answer`)), content);
}

export function scale(low, high, kind) {
  return h("span.scale", {}, low, h("span.ramp", { class: kind }), high);
}

/** For `paint`: keep the newest tokens of a scrolling box in view. */
export function showEnd(box) {
  requestAnimationFrame(() => box.scrollTo(0, box.scrollHeight));
}

/** A group that takes one Tab stop, and arrow keys within. */
export const roving = (label, columns) => ({ role: "group", "aria-label": label, "data-roving": columns ?? 0 });

/** Which of `count` equal parts of the event's element the pointer is over. */
export function partAt(event, count, axis = "x") {
  const box = event.target.getBoundingClientRect();
  const share = axis === "x" ? (event.clientX - box.left) / box.width : (event.clientY - box.top) / box.height;
  return Math.min(Math.max(Math.floor(share * count), 0), count - 1);
}

/** A vector as a strip of colour. `describe(index)` is its tooltip. */
export function strip(values, label, describe = (index) => `[${index}] = ${number(values[index], 4)}`) {
  const tip = (event) => describe(partAt(event, values.length));
  return h("canvas.strip", { role: "img", "aria-label": label, tip, paint: [paintVector, values, theme()] });
}

/** Tints come in steps too fine to see, so that the browser restyles only what visibly changes. */
const shade = (share) => Math.round(share * 25) / 25;

/** A cell's tint for a signed value. */
export function tint(value, largest) {
  return {
    class: ["tinted", value < 0 && "negative"],
    vars: { strength: shade(Math.min(Math.abs(value) / (largest || 1), 1)) },
  };
}

export const largestOf = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);

export const MARKS = { model: "●", penalty: "▼", draw: "◆", you: "★" };

export function describe(facts) {
  return t("token.facts", { prob: percent(facts.prob), rank: facts.rank, who: t(`by.${facts.decided}`) });
}

/** A token in running text, tinted by a share from 0 to 1. */
export function word(text, share, props, mark) {
  const [, space, rest] = text.match(/^( ?)(.+)$/s);
  return [space, h("span.word.likely", { ...props, vars: { prob: shade(share) } }, rest, mark)];
}

/** A generated token in running text: tinted by its probability, and marked when the model did not decide it. */
export function generated(facts, text, onclick) {
  const mark = facts.decided !== "model" && h("sup", {}, MARKS[facts.decided]);
  return word(text, facts.prob, { tip: describe(facts), onclick }, mark);
}
