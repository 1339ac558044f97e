// Where each head looks.

import { change } from "../actions.js";
import { ask, bytes } from "../api.js";
import { need } from "../data.js";
import { h, memo } from "../dom.js";
import { percent, say, t } from "../language.js";
import { paintAttention, theme } from "../paint.js";
import { pass, state, tokens } from "../state.js";
import { plain, visible } from "../text.js";
import { card, note, partAt, roving, scale, spelled, token, word } from "../widgets.js";

const LABELLED = 20; // up to this many tokens, the map names its rows and columns
const NUMBERED = 10; // and prints its weights
const FULL = 65535; // a weight of 1, as it travels

let known = { key: null, ids: [], maps: [] };

/** A row never changes when tokens are added after it, so only new rows are asked for. */
async function fetchMaps(request, all) {
  const key = JSON.stringify([request.off, request.layer, request.heads]);
  const ids = all.map(({ id }) => id);
  let start = 0;
  while (key === known.key && start < ids.length && ids[start] === known.ids[start]) start++;
  const maps = request.heads.map((_, index) => (start ? known.maps[index].slice(0, start) : []));
  if (start < ids.length) {
    const answer = await ask("attention", { ...request, start });
    if (!answer) return null;
    for (const [index, rows] of maps.entries()) {
      const weights = new Uint16Array(bytes(answer.maps[index]));
      for (let row = answer.start, at = 0; row < ids.length; at += ++row) {
        rows[row] = Float32Array.from(weights.subarray(at, at + row + 1)).map((weight) => weight / FULL);
      }
      rows.length = ids.length;
    }
  }
  known = { key, ids, maps };
  return { tokens: all, layer: request.layer, maps: new Map(request.heads.map((head, index) => [head, maps[index]])) };
}

function describe(all, rows, span, row, column) {
  const facts = { from: plain(all[row].text), to: plain(all[column].text) };
  if (column > row) return t("attention.masked", facts);
  if (row - column >= span) return t("attention.windowed", facts);
  return rows[row] ? t("attention.weight", { ...facts, weight: percent(rows[row][column]) }) : t("not-saved");
}

function map(all, rows, span) {
  const count = all.length;
  const labels = (name) =>
    h(
      `.${name}`,
      { "aria-hidden": true },
      all.map(({ text }) => h("span", {}, spelled(text))),
    );
  const tip = (event) => describe(all, rows, span, partAt(event, count, "y"), partAt(event, count));
  const figure = (row, column) => {
    const weight = rows[row]?.[column];
    return h(
      "span",
      { class: weight > 0.45 && "strong" },
      weight !== undefined && row - column < span && percent(weight, 0),
    );
  };
  const canvas = h("canvas", {
    role: "img",
    "aria-label": t("attention.title"),
    tip,
    paint: [paintAttention, rows, span, theme()],
  });
  return h(
    ".map",
    { class: [count <= LABELLED && "labelled", count <= NUMBERED && "numbered"], vars: { count } },
    count <= LABELLED && [labels("columns"), labels("rows")],
    h(
      ".plot.masked",
      {},
      canvas,
      count <= NUMBERED &&
        h(
          ".weights",
          {},
          all.map((_, row) => all.map((_, column) => figure(row, column))),
        ),
      count > 3 && h("span.mask-label", {}, t("attention.mask")),
    ),
  );
}

const passage = memo((all, row) => {
  const weighted = ({ text }, index) => word(visible(text), Math.sqrt(row[index]), { tip: () => percent(row[index]) });
  return h("p.passage", {}, all.map(weighted));
});

function reading(all, row) {
  const most = row.indexOf(Math.max(...row));
  const facts = { token: token(all[most].text), weight: percent(row[most]), position: most };
  return [h("p.label", {}, t("attention.last")), passage(all, row), h("p.note.most", {}, say("attention.most", facts))];
}

function layerPicker() {
  const { layers } = state.model;
  const oninput = (event) => {
    const layer = Number(event.target.value);
    change({ layer, head: state.head < layers[layer].heads ? state.head : 0 });
  };
  return h(
    "label.slider",
    {},
    h("span.label", {}, t("block")),
    h("output", {}, state.layer),
    h("input", { type: "range", name: "layer", min: 0, max: layers.length - 1, value: String(state.layer), oninput }),
  );
}

const isOff = (head) => state.settings.off.some((pair) => pair[0] === state.layer && pair[1] === head);

function headPicker(count, found, span) {
  const button = (_, head) => {
    const rows = found?.maps.size > 1 && found.maps.get(head);
    const name = t("head.number", { head });
    const current = head === state.head;
    return h(
      "button",
      {
        class: isOff(head) && "off",
        "aria-pressed": current,
        "aria-label": isOff(head) ? t("heads.off", { name }) : name,
        tabindex: current ? 0 : -1,
        onclick: () => change({ head }),
      },
      rows && h("canvas", { class: rows.length > LABELLED && "fine", paint: [paintAttention, rows, span, theme()] }),
      head,
    );
  };
  return [h("p.label", {}, t("head")), h(".thumbnails", roving(t("head")), Array.from({ length: count }, button))];
}

export function attention() {
  const { heads, window, kind } = state.model.layers[state.layer];
  const panel = (left, ...right) =>
    card(
      "attention",
      t("attention.title"),
      note(t("attention.note")),
      h(".pair", {}, h(".scroller", {}, left), h(".controls", {}, layerPicker(), right)),
    );
  if (!heads) return panel(h("p.aside", {}, t("attention.none", { layer: state.layer, kind: t(`mixer.${kind}`) })));

  const all = tokens();
  const wanted = all.length <= state.model.limits.all_heads ? [...Array(heads).keys()] : [state.head];
  const request = { ...pass(), layer: state.layer, heads: wanted };
  const found = need("attention", request, () => fetchMaps(request, all));
  const span = window ?? Number.POSITIVE_INFINITY;
  const rows = found && (found.maps.get(state.head) ?? [...found.maps.values()][0]);
  return panel(
    rows ? map(found.tokens, rows, span) : found === null && h("p.aside", {}, t("not-saved")),
    headPicker(heads, found, span),
    isOff(state.head) && h("p.aside.off", {}, t("attention.off")),
    rows?.at(-1) && reading(found.tokens, rows.at(-1)),
    rows && !rows[0] && note(t("attention.partial")),
    window && note(t("attention.window", { window })),
    note(scale(percent(0, 0), percent(1, 0))),
  );
}
