// A saved page carries the engine's answers with it. `record.py` writes them.

import { alike, pass, state } from "./state.js";

const holder = document.getElementById("recording");

export const recording = holder && JSON.parse(holder.textContent);

/** The answers about the step after `reply`, if it was recorded with these settings. */
export function recordedStep(reply = pass().reply, settings = state.settings) {
  return recording.steps[reply.join()]?.find((step) => alike(step.settings, settings));
}

/** The rows of a map are kept one by one, since branches share them. */
function attention({ prompt, reply, off, layer, heads }) {
  const rows = [];
  let length = prompt.length + reply.length;
  for (; length > 0; length--) {
    const row = recording.attention[`${off}|${length}|${reply.slice(0, Math.max(length - prompt.length, 0))}`];
    if (!row) break;
    rows.unshift(atob(row[layer]));
  }
  const count = recording.model.layers[layer].heads;
  const map = (head) => rows.map((row) => row.slice((head * row.length) / count, ((head + 1) * row.length) / count));
  return rows.length ? { start: length, maps: heads.map((head) => btoa(map(head).join(""))) } : null;
}

const ROUTES = {
  model: () => recording.model,
  tokens: () => recording.prompt,
  timing: (settings) => (alike(settings, recording.run.settings) ? recording.timing : null),
  hand: () => recordedStep().hand,
  step: ({ reply }) => recordedStep(reply)?.step,
  inside: ({ reply }) => recordedStep(reply)?.inside,
  why: ({ reply, rival }) => new Map(recordedStep(reply)?.why).get(rival),
  token: ({ id, position }) => recording.tokens[`${id}@${position}`],
  attention,
  train: ({ text }) => recording.training[text],
  context: () => recording.context,
};

export const replay = (route, request) => ROUTES[route](request) ?? null;
