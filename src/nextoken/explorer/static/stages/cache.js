// 7. The same tokens with the KV cache and without, timed by the engine.

import { rounded, sum } from "../arithmetic.js";
import { need } from "../data.js";
import { h } from "../dom.js";
import { number, t } from "../language.js";
import { recording } from "../recorded.js";
import { alike, ROOT, state, stepRequest, update } from "../state.js";
import { card, meter, more, note, token } from "../widgets.js";

const UNASKED = 64; // a prompt of up to this many tokens is measured as soon as the stage is in sight
const COUNTED = 32;

let asked = null; // {prompt, request, since}: `since` is the first turn with this prompt and these settings
let turns = 0;

const current = () => asked?.prompt === state.prompt && alike(asked.request, state.settings);

function measure() {
  const request = { ...stepRequest(state.settings, ROOT), turn: ++turns };
  asked = { prompt: state.prompt, request, since: current() ? asked.since : turns };
}

const total = (steps, key) => sum(steps.map((step) => rounded(step[key], 1))); // of the figures as they are printed

/** One cell for each position while they can be counted, and after that a bar for each kind. */
function cells(kept, computed, longest) {
  const run = (kind, count) =>
    longest <= COUNTED ? Array.from({ length: count }, () => h(kind)) : count > 0 && h(kind, { vars: { span: count } });
  return h("span.cells", { vars: { longest } }, run("span.kept", kept), run("span.computed", computed));
}

function side(name, steps, { longest, slowest }) {
  const row = ({ text, length, positions, ms }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, token(text)),
      h(
        "td.positions",
        {},
        h("span.meter", {}, cells(length - positions, positions, longest), h("span.figure", {}, number(positions))),
      ),
      h("td.time", {}, meter(number(rounded(ms, 1), 1), ms / slowest, "neutral")),
    );
  const heading = (key) => h("th", { scope: "col" }, t(key));
  return h(
    "table.timing",
    { class: name },
    h("caption", {}, t(`cache.${name}`)),
    h("thead", {}, h("tr", {}, ["choice.token", "cache.positions", "cache.time"].map(heading))),
    h("tbody", {}, steps.map(row)),
    h(
      "tfoot",
      {},
      h(
        "tr",
        {},
        h("th", { scope: "row" }, t("cache.total")),
        h("td", {}, number(total(steps, "positions"))),
        h("td", {}, number(total(steps, "ms"), 1)),
      ),
    ),
  );
}

function results({ on, off, same }) {
  if (!on.length) return note(t("stop.context"));
  const scales = { longest: on.at(-1).length, slowest: Math.max(...[...on, ...off].map(({ ms }) => ms)) };
  const ratio = (key) => number(total(off, key) / Math.max(total(on, key), 0.1), 1);
  return [
    h(".pair", {}, side("on", on, scales), side("off", off, scales)),
    h(
      "p.note.legend",
      {},
      h("span", {}, h("span.swatch.computed"), t("cache.computed")),
      h("span", {}, h("span.swatch.kept"), t("cache.kept")),
    ),
    h(
      "p.verdict",
      {},
      t(same ? "cache.same" : "cache.differ"),
      " ",
      t("cache.ratio", { positions: ratio("positions"), time: ratio("ms") }),
    ),
  ];
}

function view(_step, inSight) {
  if (!current() && (recording || (inSight && state.prompt.tokens.length <= UNASKED))) measure();
  const latest = current() && need("timing", asked.request);
  const found = (recording || latest?.turn >= asked?.since) && latest;
  const done = found && (recording || found.turn === turns);
  const onclick = () => {
    measure();
    update();
  };
  const label = done ? "cache.again" : current() && !state.failure ? "cache.measuring" : "cache.measure";
  const button = h("button", { onclick, disabled: label === "cache.measuring" }, t(label));
  return [
    card(
      "timings",
      null,
      found && results(found),
      recording ? !found && note(t("not-saved")) : h(".row", {}, button, note(t("cache.note"))),
    ),
    more("cache.more", h("p", {}, t("cache.size", { size: number(state.model.cache_bytes_per_token / 1000, 1) }))),
  ];
}

export const cache = { name: "cache", summary: () => t("cache.summary"), view };
