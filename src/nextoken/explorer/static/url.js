// The address holds the state, after the #, so that a link shows the same run and no prompt reaches a log.

import { recording } from "./recorded.js";
import { ROOT, state } from "./state.js";

const NUMBERS = ["temperature", "top_k", "top_p", "repetition_penalty", "seed"];

const numbers = (text, separator) => text.split(separator).map((item) => (item ? Number(item) : Number.NaN));
const within = (value, low, high) => Number.isInteger(value) && value >= low && value < high;

/** As "1_0.8_50_0.95_1.1_7_3x4": sampled or not, the five numbers, then each head that is off. */
function writeSettings({ sampling, off }) {
  const values = [Number(sampling.sample), ...NUMBERS.map((name) => sampling[name])];
  return [...values, ...off.map((head) => head.join("x"))].join("_");
}

function readSettings(text) {
  const { settings, layers } = state.model;
  const [sample, ...values] = numbers(text ?? "", "_").slice(0, NUMBERS.length + 1);
  if (values.length < NUMBERS.length || !values.every(Number.isFinite)) return settings;
  const given = Object.fromEntries(NUMBERS.map((name, index) => [name, values[index]]));
  const { temperature, top_k, top_p, repetition_penalty, seed } = given;
  const whole = within(top_k, 0, 2 ** 31) && Number.isSafeInteger(seed);
  if (!(whole && temperature >= 0 && top_p > 0 && top_p <= 1 && repetition_penalty > 0)) return settings;
  const heads = text.split("_").slice(NUMBERS.length + 1);
  const off = heads.map((head) => numbers(head, "x").slice(0, 2));
  return {
    sampling: { ...settings.sampling, sample: sample === 1, ...given },
    off: off.filter(([layer, head]) => within(head, 0, layers[layer]?.heads ?? 0)),
  };
}

/** Each node is "parent.id.n", where n says which of the settings under `with` it was chosen with. */
function readTree(fields) {
  const used = fields.getAll("with").map(readSettings);
  const nodes = [];
  for (const item of (fields.get("tree") ?? "").split("_").slice(0, state.model.limits.nodes)) {
    const [parent, id, index] = numbers(item, ".");
    if (!within(parent, ROOT, nodes.length) || !within(id, 0, state.model.vocabulary) || !used[index]) break;
    nodes.push({ parent, id, settings: used[index] });
  }
  return nodes;
}

function readHand(text) {
  const { vector, matrix } = state.model.hand;
  const values = numbers(text ?? "", "_");
  const fits = values.length === vector.length + matrix.flat().length && values.every((x) => Math.abs(x) <= 1000);
  if (!fits) return { vector, matrix };
  return { vector: values.splice(0, vector.length), matrix: matrix.map((row) => values.splice(0, row.length)) };
}

export function readLook() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const among = (name, ...values) => values.find((value) => value === fields.get(name)) ?? null;
  return { language: among("lang", "en", "es"), theme: among("theme", "light", "dark") };
}

/** What the address asks for. Anything in it that makes no sense for this model falls back to the default. */
export function readUrl() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const whole = (name, low, high, fallback) => {
    const value = Number(fields.get(name) ?? Number.NaN);
    return within(value, low, high) ? value : fallback;
  };
  const { layers, opening, chat } = state.model;
  const run = recording?.run ?? {
    ...(fields.has("text") ? { text: fields.get("text"), chat: chat && fields.has("chat") } : opening),
    nodes: readTree(fields),
    settings: readSettings(fields.get("set")),
    hand: readHand(fields.get("hand")),
  };
  const firstWithHeads = layers.findIndex((layer) => layer.heads);
  const layer = whole("layer", 0, layers.length, Math.max(firstWithHeads, 0));
  return {
    ...run,
    ...readLook(),
    at: whole("at", ROOT, run.nodes.length, ROOT),
    layer,
    head: whole("head", 0, layers[layer].heads, 0),
    position: whole("token", 0, Number.POSITIVE_INFINITY, null),
    rival: fields.get("word") || whole("rival", 0, state.model.vocabulary, null),
  };
}

function runFields() {
  const { prompt, nodes, settings, hand, model, rival } = state;
  const used = [...new Set(nodes.map((node) => writeSettings(node.settings)))];
  const tree = nodes.map((node) => [node.parent, node.id, used.indexOf(writeSettings(node.settings))].join("."));
  const writeHand = ({ vector, matrix }) => [...vector, ...matrix.flat()].join("_");
  return [
    ["text", prompt.text],
    ["chat", prompt.chat ? 1 : null],
    ["set", writeSettings(settings)],
    ["tree", tree.join("_") || null],
    ...used.map((text) => ["with", text]),
    [typeof rival === "string" ? "word" : "rival", rival],
    ["hand", writeHand(hand) === writeHand(model.hand) ? null : writeHand(hand)],
  ];
}

/** With `keep`, the browser's Back button returns to the state as it is now. */
export function writeUrl(keep = false) {
  if (!state.prompt) return;
  const fields = [
    ...(recording ? [] : runFields()),
    ["at", state.at === ROOT ? null : state.at],
    ["layer", state.layer],
    ["head", state.head],
    ["token", state.position],
    ["lang", state.language],
    ["theme", state.theme],
  ];
  const hash = `#${new URLSearchParams(fields.filter(([, value]) => value !== null))}`;
  const address = location.href.split("#")[0] + hash;
  if (hash !== location.hash) history.replaceState(null, "", address);
  if (keep) history.pushState(null, "", address);
}
