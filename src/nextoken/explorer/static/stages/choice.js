// 5. From logits to one token. The engine's sampler computes every bar; the sliders only ask it again.

import { canTake, setSampling, take } from "../actions.js";
import { placesOfDraw, printed } from "../arithmetic.js";
import { h } from "../dom.js";
import { number, percent, say, t } from "../language.js";
import { recording } from "../recorded.js";
import { state } from "../state.js";
import { plain } from "../text.js";
import { card, meter, more, note, segmented, spelled, token } from "../widgets.js";
import { askWhy } from "./why.js";

const SLIDERS = {
  repetition_penalty: { min: 1, max: 2, step: 0.01, digits: 2 },
  temperature: { min: 0, max: 2, step: 0.05, digits: 2 },
  top_k: { min: 0, max: 100, step: 1, digits: 0 },
  top_p: { min: 0.05, max: 1, step: 0.01, digits: 2 },
};

export const chosenOf = (step) => step.candidates.find(({ id }) => id === step.chosen);

function effect(name, step) {
  const value = state.settings.sampling[name];
  if (name === "repetition_penalty")
    return value === 1 ? t("effect.off") : t("effect.penalty", { count: step.penalised });
  if (step.draw === null) return t(name === "temperature" && value === 0 ? "effect.frozen" : "effect.greedy");
  if (name === "temperature") return t(value < 1 ? "effect.sharper" : value > 1 ? "effect.flatter" : "effect.same");
  const cut = step.cuts.find((filter) => filter.name === name);
  if (!cut) return t("effect.off");
  return t(cut === step.cuts[0] ? "effect.cut" : "effect.cut-more", { count: cut.kept, mass: percent(cut.share) });
}

function controls(step) {
  const { sampling } = state.settings;
  const slider = ([name, { digits, ...range }]) => {
    const drawing = name !== "repetition_penalty";
    const oninput = (event) => setSampling({ [name]: Number(event.target.value), ...(drawing && { sample: true }) });
    return h(
      "label.slider",
      { class: [name, drawing && !sampling.sample && "idle"] },
      h("span.label", {}, t(name)),
      h("output", {}, number(sampling[name], digits)),
      h("input", { type: "range", name, ...range, value: String(sampling[name]), disabled: !!recording, oninput }),
      h("span.effect", {}, effect(name, step)),
    );
  };
  const modes = [
    [false, t("greedy")],
    [true, t("sampled")],
  ];
  return h(
    ".controls",
    {},
    segmented(t("choice.mode"), sampling.sample, modes, (sample) => setSampling({ sample }), !!recording),
    Object.entries(SLIDERS).map(slider),
    recording && note(t("choice.saved")),
  );
}

function table(step) {
  const { candidates, rest } = step;
  // Only differences between logits matter, so their bars start just under the lowest one shown.
  const values = candidates.flatMap(({ logit, score }) => [logit, score ?? logit]);
  const high = Math.max(...values);
  const low = Math.min(...values) - 0.15 * (high - Math.min(...values) || 1);
  const along = (value) => ((value ?? low) - low) / (high - low);

  const final = ({ final: share, tempered, cut, id }) => {
    const label = cut ? h("span.cut", {}, t("choice.cut", { filter: t(cut).toLowerCase() })) : percent(share);
    return meter(label, share, id === step.chosen && "chosen", step.draw === null ? undefined : tempered);
  };
  const row = (candidate) => {
    const { id, text, logit, score, prob, cut } = candidate;
    const lowered = score !== logit;
    const offer = { disabled: !canTake(id), tip: t("choice.take", { token: plain(text) }), onclick: take(id) };
    return h(
      "tr",
      { class: [id === step.chosen && "chosen", cut && "removed"], "data-id": id },
      h("th", { scope: "row" }, h("button.token", offer, spelled(text))),
      h(
        "td.logit",
        {},
        meter(
          [lowered && h("s", {}, number(logit, 2)), number(score, 2)],
          along(score),
          "neutral",
          lowered ? along(logit) : undefined,
        ),
      ),
      h("td.prob", {}, meter(percent(prob), prob)),
      h("td.final", {}, final(candidate)),
      h(
        "td.ask",
        {},
        id !== step.chosen &&
          !recording &&
          h(
            "button",
            {
              "aria-label": t("why.about", { token: plain(text) }),
              tip: t("why.title"),
              onclick: () => askWhy(id, true),
            },
            "?",
          ),
      ),
    );
  };
  const others = h(
    "tr.rest",
    {},
    h("th", { scope: "row", colspan: 2 }, t("choice.rest", { count: rest.count })),
    h("td.prob", {}, meter(percent(rest.prob), rest.prob)),
    h("td.final", {}, final(rest)),
    h("td.ask"),
  );
  const heading = (key) => h("th", { scope: "col", class: key }, t(key), h("small", {}, t(`${key}.sub`)));
  return h(
    "table.candidates",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        h("th", { scope: "col" }, t("choice.token")),
        ["logit", "probability", "final"].map(heading),
        h("td.ask"),
      ),
    ),
    h("tbody", {}, candidates.map(row), rest.count > 0 && others),
  );
}

function draw(step) {
  const chosen = token(chosenOf(step).text, "chosen");
  if (step.draw === null) return h("p.verdict", {}, say("choice.argmax", { token: chosen }));
  const hit = step.segments.find(({ id }) => id === step.chosen);
  const point = (value) => printed(value, placesOfDraw(step.draw, hit.start, hit.start + hit.width));
  const segment = ({ id, text, start, width, count }) => {
    const name = id === null ? t("choice.rest", { count }) : plain(text);
    const props = { class: [id === step.chosen && "chosen", id === null && "others"], vars: { start, width } };
    return h(
      "span.segment",
      { ...props, tip: `${name}: ${point(start)} – ${point(start + width)}` },
      id !== null && width > 0.04 && name,
    );
  };
  const again = () => setSampling({ seed: state.settings.sampling.seed + 1 });
  return h(
    ".draw",
    {},
    h(
      ".ruler",
      {},
      h(".segments", {}, step.segments.map(segment)),
      h("span.needle", { vars: { at: step.draw } }, h("span", {}, point(step.draw))),
    ),
    h(
      ".row",
      {},
      h(
        "p.verdict",
        {},
        say("choice.drawn", { draw: point(step.draw), token: chosen, seed: String(state.settings.sampling.seed) }),
      ),
      !recording && h("button", { onclick: again }, t("choice.again")),
    ),
  );
}

export const choice = {
  name: "choice",
  summary: (step) => `${plain(chosenOf(step).text)}  ${percent(chosenOf(step).prob, 0)}`,
  view: (step) => [
    card("choosing", null, h(".pair", {}, table(step), controls(step)), draw(step)),
    more("choice.more"),
  ],
};
