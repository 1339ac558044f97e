// Views say what they need while they draw. They get the latest answer at once, and are drawn again when a newer one
// comes. Each need has one question under way at most, so a dragged slider never builds a queue.

import { ask } from "./api.js";
import { state, update } from "./state.js";

const QUIET_MS = 400;
const slots = new Map();
let scope = null;
let quiet = true;
let timer = 0;

/** Draw a view, and learn whether any of its answers is out of date. A view out of sight waits for a quiet moment. */
export function drawing(inSight, view) {
  scope = { eager: inSight || quiet, stale: false };
  return { content: view(), stale: scope.stale };
}

export function stir() {
  quiet = false;
  clearTimeout(timer);
  timer = setTimeout(() => {
    quiet = true;
    update();
  }, QUIET_MS);
}

/** Undefined until the first answer. `fetcher` stands in for asking the route `name`. */
export function need(name, request, fetcher = () => ask(name, request)) {
  if (!slots.has(name)) slots.set(name, {});
  const slot = slots.get(name);
  const key = JSON.stringify(request);
  if (slot.key !== key) {
    scope.stale = true;
    if (scope.eager && !slot.waiting && slot.failed !== key) refresh(slot, key, fetcher);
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
