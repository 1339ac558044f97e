// Views say what they need while they draw. They get the latest answer at once, and are drawn again when a newer one
// comes. Each need has one question under way at most, so a dragged slider never builds a queue.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { state, stepRequest, update } from "./state.js";

const QUIET_MS = 400;
const slots = new Map();
const drawn = new Map();
let stale = false; // whether the view being drawn has been given an old answer
let quiet = true;
let timer = 0;

/**
 * Draw a view, and learn whether it is out of date. One that is out of sight stays as it was until the reader pauses,
 * so a step costs only what is on the screen.
 */
export function drawing(name, inSight, view) {
  if (!inSight && !quiet && !state.failure) return { content: drawn.get(name), stale: true };
  stale = false;
  drawn.set(name, h(".contents", {}, view()));
  return { content: drawn.get(name), stale };
}

export function stir() {
  quiet = false;
  clearTimeout(timer);
  timer = setTimeout(() => {
    quiet = true;
    update();
  }, QUIET_MS);
}

/** The choice that is on show, which every stage is drawn from. */
export function currentStep() {
  stale = false;
  return { step: state.prompt && need("step", stepRequest()), stale };
}

/** Undefined until the first answer. `fetcher` stands in for asking the route `name`. */
export function need(name, request, fetcher = () => ask(name, request)) {
  if (!slots.has(name)) slots.set(name, {});
  const slot = slots.get(name);
  const key = JSON.stringify(request);
  if (slot.key !== key) {
    stale = true;
    if (!slot.waiting && slot.failed !== key) refresh(slot, key, fetcher);
  }
  return slot.value;
}

async function refresh(slot, key, fetcher) {
  slot.waiting = true;
  try {
    Object.assign(slot, { value: await fetcher(), key, failed: null });
  } catch (failure) {
    slot.failed = key;
    Object.assign(state, { failure, playing: false });
  }
  slot.waiting = false;
  update();
}

export function forgive() {
  for (const slot of slots.values()) slot.failed = null;
  update({ failure: null });
}
