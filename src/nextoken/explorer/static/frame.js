// What surrounds the stages: the path down the side, and the bar that holds the text and steps through it.

import { advance, back, play, retry, save, stopped } from "./actions.js";
import { currentStep, drawing } from "./data.js";
import { h } from "./dom.js";
import { compact, explain, language, percent, t } from "./language.js";
import { overview } from "./overview.js";
import { theme } from "./paint.js";
import { recording } from "./recorded.js";
import { currentStage, inSight, reveal, STAGES, section } from "./stages/index.js";
import { lineTo, ROOT, state, update } from "./state.js";
import { running, visible } from "./text.js";
import { generated, headsOff, playButton, segmented } from "./widgets.js";

const TAIL = 48; // tokens of the text that the bar holds

export function frame() {
  if (!state.settings) return h("main.waiting", {}, alert() || h("p", {}, t("loading")));
  const { step, stale } = currentStep();
  return [
    h("aside.rail", { class: state.menu && "open" }, identity(), path(step), tools()),
    h(
      ".column",
      {},
      h(
        ".dock",
        { "aria-busy": (stale || state.working > 0) && !state.failure },
        h(".dock-row", {}, sentence(step, stale), transport()),
        headsOff("p"),
        alert(),
      ),
      h(
        "main",
        {},
        opening(step),
        STAGES.map((stage, index) => section(stage, index, step, stale)),
        h("footer", {}, t("keys")),
      ),
    ),
  ];
}

function opening(step) {
  const { content, stale } = drawing("opening", inSight("opening"), () => overview(state.prompt && step));
  const lead = t(recording ? "lead.saved" : "lead");
  return h(
    "section",
    { id: "opening", class: state.refusal && "outdated", "aria-busy": stale && !state.failure },
    h("header", {}, h("h1", {}, t("heading")), h("p", {}, lead)),
    content,
  );
}

function identity() {
  const { name, title, parameters, precision, backend } = state.model;
  return h(
    ".identity",
    {},
    h("p.brand", {}, "nex", h("b", {}, "token")),
    h("p.model-name", { tip: `${name} · ${precision} · ${backend}` }, title),
    h(
      "p.model-size",
      {},
      t(parameters < 1e6 ? "parameters.few" : "parameters", { count: parameters, size: compact(parameters) }),
    ),
  );
}

function path(step) {
  const station = ({ name, summary }, index) =>
    h(
      "button.station",
      { "aria-current": name === currentStage() ? "step" : null, onclick: () => reveal(name) },
      h("span.stop", {}, index + 1),
      h("span.station-name", {}, t(`${name}.name`)),
      h("span.station-value", {}, step && state.prompt && summary(step)),
    );
  return h("nav", { "aria-label": t("path") }, STAGES.map(station));
}

function tools() {
  const languages = [
    ["en", "EN"],
    ["es", "ES"],
  ];
  const other = theme() === "dark" ? "light" : "dark";
  const label = t(`theme.${other}`);
  return h(
    ".tools",
    {},
    segmented(t("language"), language(), languages, (code) => update({ language: code })),
    h("button.icon.theme", { "aria-label": label, tip: label, onclick: () => update({ theme: other }) }),
    !recording &&
      h(
        "button.save",
        { onclick: save, disabled: !state.prompt || state.saving, tip: t("save.tip") },
        t(state.saving ? "saving" : "save"),
      ),
  );
}

function sentence(step, stale) {
  if (!state.prompt) return h(".sentence");
  const reply = lineTo(state.at).map((index) => state.nodes[index].facts);
  const prompt = running(state.prompt.tokens.slice(-TAIL));
  const next = step?.candidates.find(({ id }) => id === step.chosen);
  const ending = stopped()
    ? h("span.halt", { tip: t(`stop.${stopped()}`, state.model.limits) }, t("stopped"))
    : next &&
      h(
        "span.next",
        { class: stale && "pending" },
        h("bdi", {}, visible(next.text)),
        h("small", {}, percent(next.prob, 0)),
      );
  const words = running(reply)
    .map((text, index) => text && generated(reply[index], text))
    .slice(-TAIL);
  return h(
    ".sentence",
    {},
    h("p", {}, h("span.given", {}, reply.length <= TAIL && prompt.join("")), h("span", {}, words), ending),
  );
}

function transport() {
  const blocked = !state.prompt || !!state.refusal || !!stopped();
  return h(
    ".transport",
    {},
    h("button.icon.back", { "aria-label": t("back"), tip: t("back"), disabled: state.at === ROOT, onclick: back }),
    h("button.primary", { disabled: blocked, onclick: () => advance() }, t(recording ? "forward" : "generate")),
    playButton("tokens", blocked, play),
    h("button.icon.menu", {
      "aria-label": t("menu.open"),
      "aria-expanded": state.menu,
      onclick: () => update({ menu: !state.menu }),
    }),
  );
}

function alert() {
  const { failure, notice } = state;
  const banner = (kind, problem, label, onclick) =>
    problem && h("p.alert", { class: kind, role: "alert" }, explain(problem), h("button", { onclick }, t(label)));
  return (
    banner("failure", failure, "retry", retry) ?? banner("notice", notice, "close", () => update({ notice: null }))
  );
}
