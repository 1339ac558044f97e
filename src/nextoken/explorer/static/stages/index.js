// The stages in order, and which of them are in sight.

import { drawing } from "../data.js";
import { h } from "../dom.js";
import { say, t } from "../language.js";
import { state, update } from "../state.js";
import { blocks } from "./blocks.js";
import { cache } from "./cache.js";
import { choice } from "./choice.js";
import { context } from "./context.js";
import { hand } from "./hand.js";
import { loop } from "./loop.js";
import { prompt } from "./prompt.js";
import { scores } from "./scores.js";
import { training } from "./training.js";
import { vectors } from "./vectors.js";

/** Each has a `name`, a `summary(step)` for the path, and a `view(step, inSight)`. One that is `alone` needs no step. */
export const STAGES = [prompt, vectors, blocks, scores, choice, loop, cache, hand, training, context];

function watcher(rootMargin) {
  const names = new Set();
  const note = (entries) => {
    for (const { target, isIntersecting } of entries) names[isIntersecting ? "add" : "delete"](target.id);
    update();
  };
  return { names, observer: new IntersectionObserver(note, { rootMargin }) };
}

const seen = watcher("-110px 0px -60px 0px");
const central = watcher("-35% 0px -64% 0px");

export function observeStages() {
  for (const node of document.querySelectorAll("section")) {
    seen.observer.observe(node);
    central.observer.observe(node);
  }
}

export const currentStage = () => [...central.names].at(-1);

export const inSight = (name) => seen.names.has(name);

export function reveal(name) {
  const target = document.getElementById(name);
  update({ menu: false });
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

export function section({ name, view, alone }, index, step, stepIsStale) {
  const ready = alone || (step && state.prompt);
  const { content, stale } = drawing(name, inSight(name), () => ready && view(step, inSight(name)));
  const outdated = alone ? state.failure && stale : state.refusal || (state.failure && (stale || stepIsStale));
  return h(
    "section",
    {
      id: name,
      tabindex: -1,
      class: outdated && "outdated",
      "aria-busy": (stale || stepIsStale) && !state.failure,
      "aria-labelledby": `${name}-title`,
    },
    h(
      "header",
      {},
      h("h2", { id: `${name}-title` }, h("span.number", {}, index + 1), t(`${name}.title`)),
      h("p", {}, say(`${name}.lead`, { ...state.model, layers: state.model.layers.length })),
    ),
    content,
  );
}
