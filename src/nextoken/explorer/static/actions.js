// What a reader can do. Actions that wait for the engine run one after another, so quick clicks are all counted.

import { ask, Failure, post } from "./api.js";
import { forgive, stir } from "./data.js";
import { recordedStep, recording } from "./recorded.js";
import { base, childrenOf, lineTo, pass, ROOT, state, stepRequest, update } from "./state.js";
import { readUrl, writeUrl } from "./url.js";

const TYPING_MS = 250;
const PLAY_MS = 450;

let queue = Promise.resolve();
let typing = 0;
let player = 0;

function inTurn(work) {
  update({ working: state.working + 1 });
  queue = queue
    .then(work)
    .catch((failure) => update({ failure, playing: false }))
    .then(() => update({ working: state.working - 1 }));
  return queue;
}

export function change(changes) {
  if (state.failure) forgive();
  stir();
  update(changes);
}

/** Show what the address holds. It has only ids and settings: each token's facts come from the engine again. */
export function open() {
  return inTurn(async () => {
    state.model ??= await ask("model");
    const { nodes, at, ...wanted } = readUrl();
    update({ ...wanted, prompt: null, nodes: [], at: ROOT, playing: false });
    const prompt = await tokenise();
    if (!prompt) return;
    for (const node of nodes) {
      node.facts ??= await factsOf(node.id, stepRequest(node.settings, node.parent, { prompt, nodes }));
    }
    update({ prompt, nodes });
    goTo(at, { position: wanted.position, rival: wanted.rival });
  });
}

async function factsOf(id, request) {
  const listed = (step) => step.candidates.find((candidate) => candidate.id === id);
  return listed(await ask("step", request)) ?? listed(await ask("step", { ...request, also: id }));
}

async function tokenise() {
  const { text, chat, model } = state;
  try {
    if (text.length > model.limits.characters) {
      throw new Failure("characters", { count: text.length, limit: model.limits.characters });
    }
    const { tokens } = await ask("tokens", { text, chat });
    update({ refusal: null });
    return { text, chat, tokens };
  } catch (failure) {
    update(failure.code === "unreachable" ? { failure } : { refusal: failure });
    return null;
  }
}

async function readPrompt() {
  clearTimeout(typing);
  if (state.prompt?.text === state.text && state.prompt.chat === state.chat) return update({ refusal: null });
  const prompt = await tokenise();
  if (!prompt) return;
  if (state.nodes.length) writeUrl(true);
  change({ prompt, nodes: [], at: ROOT, position: null, rival: null });
}

export function type(changes, wait = TYPING_MS) {
  change({ ...changes, playing: false });
  clearTimeout(typing);
  typing = setTimeout(() => inTurn(readPrompt), wait);
}

export function retry() {
  forgive();
  return state.settings ? inTurn(readPrompt) : open();
}

export function goTo(at, view = { position: null, rival: null }) {
  state.at = at;
  change({ ...view, settings: recording ? recordedStep(pass().reply).settings : state.settings });
}

export function back() {
  update({ playing: false });
  return inTurn(() => state.at !== ROOT && goTo(state.nodes[state.at].parent));
}

/** Why nothing can follow the node on show, or null. */
export function stopped() {
  const { model, prompt, nodes, at } = state;
  const length = lineTo(at).length;
  if (nodes[at]?.facts.end) return "end token";
  if (prompt.tokens.length + length >= model.context) return "context";
  if (recording) return childrenOf(at).length ? null : (recording.stopped_by ?? "recording");
  return length >= model.limits.reply ? "limit" : null;
}

export const childWith = (id) => childrenOf(base()).find((child) => state.nodes[child].id === id);

export function canTake(id) {
  if (recording) return childWith(id) !== undefined;
  return !state.refusal && [null, "end token"].includes(stopped());
}

/** Append a token: the one that the engine chooses, or the reader's own. */
export function advance(token) {
  return inTurn(async () => {
    await readPrompt();
    if (!state.prompt || state.refusal || (token === undefined ? stopped() : !canTake(token))) {
      return update({ playing: false });
    }
    if (recording) return goTo(childWith(token ?? recordedStep(pass().reply).next));
    const node = { parent: base(), settings: state.settings };
    const request = stepRequest();
    node.id = token ?? (await ask("step", request)).chosen;
    node.facts = await factsOf(node.id, request);
    if (node.parent !== base()) return; // the reader moved meanwhile
    const index = childWith(node.id) ?? state.nodes.length;
    if (index >= state.model.limits.nodes) throw new Failure("tree", { limit: state.model.limits.nodes });
    state.nodes[index] = node;
    goTo(index);
  });
}

export async function play() {
  const turn = ++player;
  update({ playing: !state.playing });
  while (state.playing && turn === player) {
    await advance();
    if (!state.prompt || stopped()) update({ playing: false });
    await new Promise((resolve) => setTimeout(resolve, PLAY_MS));
  }
}

export function setSampling(changes) {
  change({ settings: { ...state.settings, sampling: { ...state.settings.sampling, ...changes } } });
}

export function setOff(off) {
  change({ settings: { ...state.settings, off } });
}

export async function save() {
  const { prompt, nodes, at, settings, hand } = state;
  const run = { text: prompt.text, chat: prompt.chat, at, settings, hand };
  run.nodes = nodes.map(({ parent, id, settings }) => ({ parent, id, settings }));
  update({ saving: true, playing: false });
  try {
    const href = URL.createObjectURL(await (await post("export", run)).blob());
    Object.assign(document.createElement("a"), { href, download: "nextoken-run.html" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (failure) {
    update({ failure });
  }
  update({ saving: false });
}
