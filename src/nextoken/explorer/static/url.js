// The address holds the state, after the #, so that a link shows the same run and no prompt reaches a log.

import { recording } from "./recorded.js";
import { currentRun, ROOT, state, textKey } from "./state.js";

const NUMBERS = ["temperature", "top_k", "top_p", "repetition_penalty", "seed"];

// What is on show, and its field.
const VIEW = {
  layer: "layer",
  head: "head",
  position: "token",
  guess: "guess",
  answer: "answer",
  language: "lang",
  theme: "theme",
};

let held = null; // after a link that could not be opened whole: the address that stands for what is shown of it

const numbers = (text, separator) => text.split(separator).map((item) => (item ? Number(item) : Number.NaN));
const within = (value, low, high) => Number.isInteger(value) && value >= low && value < high;
const hashOf = (fields) => `#${new URLSearchParams(fields.filter(([, value]) => value !== null))}`;

function whole(fields, name, high) {
  const value = Number(fields.get(name) ?? Number.NaN);
  return within(value, 0, high) ? value : null;
}

/** As "1_0.8_50_0.95_1.1_7_3x4": sampled or not, the five numbers, then each head that is off. */
function writeSettings({ sampling, off }) {
  const values = [Number(sampling.sample), ...NUMBERS.map((name) => sampling[name])];
  return [...values, ...off.map((head) => head.join("x"))].join("_");
}

/** Null if it cannot be read. */
function readSettings(text) {
  const { settings, layers } = state.model;
  const [sample, ...values] = numbers(text ?? "", "_").slice(0, NUMBERS.length + 1);
  if (values.length < NUMBERS.length || !values.every(Number.isFinite)) return null;
  const given = Object.fromEntries(NUMBERS.map((name, index) => [name, values[index]]));
  const { temperature, top_k, top_p, repetition_penalty, seed } = given;
  const whole = within(top_k, 0, 2 ** 31) && Number.isSafeInteger(seed);
  if (!(whole && temperature >= 0 && top_p > 0 && top_p <= 1 && repetition_penalty > 0)) return null;
  const heads = text.split("_").slice(NUMBERS.length + 1);
  const off = heads.map((head) => numbers(head, "x").slice(0, 2));
  if (!off.every(([layer, head]) => within(head, 0, layers[layer]?.heads ?? 0))) return null;
  return { sampling: { ...settings.sampling, sample: sample === 1, ...given }, off };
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
  if (!fits) return null;
  return { vector: values.splice(0, vector.length), matrix: matrix.map((row) => values.splice(0, row.length)) };
}

/** `train` is "rate_steps". */
function readTraining(fields) {
  const { rates, limits } = state.model;
  const [rate, steps] = numbers(fields.get("train") ?? "", "_");
  const readable = fields.has("sentences") && rates.includes(rate) && within(steps, 0, limits.steps + 1);
  return readable ? { text: fields.get("sentences"), rate, steps } : null;
}

function readContext(fields) {
  const [question, note] = [fields.get("question"), fields.get("note")];
  return question === null || note === null ? null : { question, note, asked: fields.has("asked") };
}

export function readLook(fields = new URLSearchParams(location.hash.slice(1))) {
  const among = (name, ...values) => values.find((value) => value === fields.get(name));
  const { language = null, theme = null } = recording?.run.view ?? {};
  return { language: among("lang", "en", "es") ?? language, theme: among("theme", "light", "dark") ?? theme };
}

/**
 * A link starts with `model` and finishes with `end`; one from before those fields has `set` and then `head`. Where
 * it is cut off, the piece that was cut through is dropped, since it could read as another number.
 */
function readFields(hash) {
  const fields = new URLSearchParams(hash.slice(1));
  const cut = fields.has("model") ? !fields.has("end") : fields.has("text") && fields.has("set") && !fields.has("head");
  if (!cut) return { fields, cut };
  const entries = [...fields];
  const [name, value] = entries.pop();
  if (name === "text") entries.push([name, value]);
  if (name === "tree") entries.push([name, value.replace(/_?[^_]*$/, "")]);
  return { fields: new URLSearchParams(entries), cut };
}

/** Whose link it is. Another model's ids, heads and settings would mean something else here, so only its text stays. */
function checkModel(fields) {
  if (!fields.has("model")) return null;
  const { signature, title } = state.model;
  const [identity, precision, ...name] = fields.get("model").split(".");
  const [ownIdentity, ownPrecision] = signature.split(".");
  if (identity === ownIdentity) {
    return precision === ownPrecision
      ? null
      : { code: "link-precision", facts: { made: precision, running: ownPrecision } };
  }
  for (const field of ["set", "with", "tree", "at", "rival", "layer", "head", "token", "answer"]) fields.delete(field);
  const made = name.join(".");
  return { code: made === title ? "link-version" : "link-model", facts: { made, running: title } };
}

function readRun(fields) {
  const { examples, chat, settings, hand } = state.model;
  const read = {
    nodes: readTree(fields),
    settings: readSettings(fields.get("set")),
    hand: readHand(fields.get("hand")),
  };
  const run = {
    ...(fields.has("text") ? { text: fields.get("text"), chat: chat && fields.has("chat") } : examples[0]),
    nodes: read.nodes,
    settings: read.settings ?? settings,
    hand: read.hand ?? { vector: hand.vector, matrix: hand.matrix },
    training: readTraining(fields),
    context: readContext(fields),
  };
  const damaged =
    read.nodes.length < (fields.get("tree")?.split("_").length ?? 0) ||
    (fields.has("set") && !read.settings) ||
    (fields.has("hand") && !read.hand) ||
    (fields.has("sentences") && !run.training);
  return { run, damaged };
}

function readView(fields) {
  const { layers, vocabulary } = state.model;
  const firstWithHeads = layers.findIndex((layer) => layer.heads);
  const layer = whole(fields, "layer", layers.length) ?? Math.max(firstWithHeads, 0);
  return {
    ...readLook(fields),
    layer,
    head: whole(fields, "head", layers[layer].heads) ?? 0,
    position: whole(fields, "token", Number.POSITIVE_INFINITY),
    guess: whole(fields, "guess", Number.POSITIVE_INFINITY),
    answer: whole(fields, "answer", Number.POSITIVE_INFINITY),
    rival: fields.get("word") || whole(fields, "rival", vocabulary),
  };
}

/** The run that an address asks for, the text typed over it, and a notice if not all of it can be shown. */
export function readUrl(hash) {
  const { fields, cut } = readFields(hash || (recording ? hashOf(viewFields(recording.run)) : ""));
  const foreign = checkModel(fields);
  const { run, damaged } = recording ? { run: recording.run } : readRun(fields);
  const draft = fields.has("draft") && {
    text: fields.get("draft"),
    chat: state.model.chat && fields.has("draft-chat"),
  };
  return {
    run: { ...run, at: whole(fields, "at", run.nodes.length) ?? ROOT, view: readView(fields) },
    typed: draft || { text: run.text, chat: run.chat },
    notice: cut || damaged ? { code: "link-damaged" } : foreign,
    unnamed: !recording && !fields.has("model"),
  };
}

function runFields({ text, chat, nodes, settings, hand }) {
  const { model } = state;
  const used = [...new Set(nodes.map((node) => writeSettings(node.settings)))];
  const tree = nodes.map((node) => [node.parent, node.id, used.indexOf(writeSettings(node.settings))].join("."));
  const writeHand = ({ vector, matrix }) => [...vector, ...matrix.flat()].join("_");
  return [
    ["model", `${model.signature}.${model.title}`],
    ["chat", chat ? 1 : null],
    ["text", text],
    ["set", writeSettings(settings)],
    ...used.map((written) => ["with", written]),
    ["tree", tree.join("_") || null],
    ["hand", writeHand(hand) === writeHand(model.hand) ? null : writeHand(hand)],
  ];
}

function lessonFields({ training, context }) {
  const kept = (text) => (text?.length <= state.model.limits.characters ? text : null);
  return [
    ["sentences", kept(training?.text)],
    ["train", training && `${training.rate}_${training.steps}`],
    ["question", kept(context?.question)],
    ["note", kept(context?.note)],
    ["asked", context?.asked ? 1 : null],
  ];
}

function viewFields({ at, view }) {
  return [
    ["at", at === ROOT ? null : at],
    [typeof view.rival === "string" ? "word" : "rival", view.rival],
    ...Object.entries(VIEW).map(([name, field]) => [field, view[name]]),
  ];
}

/** Text that the engine has not accepted yet, which a reload must not lose. */
function draftFields(run) {
  if (textKey(state) === textKey(run) || state.text.length > state.model.limits.characters) return [];
  return [
    ["draft", state.text],
    ["draft-chat", state.chat ? 1 : null],
  ];
}

function currentHash(withDraft = true) {
  const run = currentRun();
  if (recording) return hashOf(viewFields(run));
  const draft = withDraft ? draftFields(run) : [];
  return hashOf([...runFields(run), ...lessonFields(run), ...viewFields(run), ...draft, ["end", 1]]);
}

/** With `hold`, the link stays in the address until the reader changes something, and then behind the Back button. */
export function holdUrl(hold) {
  held = hold ? currentHash() : null;
}

/** With `keep`, the browser's Back button returns to the run as it is now. */
export function writeUrl(keep = false) {
  if (!state.prompt && !state.unread) return;
  const hash = currentHash(!keep);
  const address = location.href.split("#")[0] + hash;
  if (hash === held && !keep) return;
  if (!held && hash !== location.hash) history.replaceState(null, "", address);
  if (held || keep) history.pushState(null, "", address);
  held = null;
}
