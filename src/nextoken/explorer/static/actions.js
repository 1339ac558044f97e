// What a reader can do. Actions that wait for the engine run one after another, so quick clicks are all counted.

import { ask, Failure, post } from "./api.js";
import { forgive, stir } from "./data.js";
import { recordedStep, recording } from "./recorded.js";
import { base, childrenOf, currentRun, lineTo, ROOT, state, stepRequest, textKey, update } from "./state.js";
import { holdUrl, readUrl, writeUrl } from "./url.js";

const TYPING_MS = 250;
const PLAY_MS = 450;

const shelf = new Map(); // each text's run, which comes back with the text
let queue = Promise.resolve();
let typing = 0;
let player = 0;

export function inTurn(work) {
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

function shelve(run) {
  if (run.nodes.length) shelf.set(textKey(run), run);
}

/** Show what the address holds. It has only ids and settings: each token's facts come from the engine again. */
export function open() {
  const { hash } = location;
  return inTurn(async () => {
    state.model ??= await ask("model");
    if (state.prompt) shelve(currentRun());
    const { run, typed, notice, unnamed } = readUrl(hash);
    const { settings, hand, training, context, view } = run;
    forgive();
    update({
      ...typed,
      ...view,
      settings,
      hand,
      training,
      context,
      notice,
      unread: run,
      prompt: null,
      nodes: [],
      at: ROOT,
      playing: false,
    });
    holdUrl(notice || (unnamed && run.nodes.length));
    await readPrompt();
    if (unnamed && state.nodes.some(({ facts }) => facts.decided === "you")) {
      state.notice ??= { code: "link-unnamed", facts: { running: state.model.title } };
    }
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
    update(["unreachable", "model"].includes(failure.code) ? { failure } : { refusal: failure });
    return null;
  }
}

/** Move to the text as typed, and to its tree if it has one. Nothing changes until the engine has answered for all. */
async function readPrompt() {
  clearTimeout(typing);
  if (state.prompt && textKey(state.prompt) === textKey(state)) return update({ refusal: null });
  const prompt = await tokenise();
  if (!prompt) return;
  const left = currentRun();
  const moved = textKey(left) !== textKey(prompt);
  const { nodes, at } = moved ? (shelf.get(textKey(prompt)) ?? { nodes: [], at: ROOT }) : left;
  for (const node of nodes) {
    node.facts ??= await factsOf(node.id, stepRequest(node.settings, node.parent, { prompt, nodes }));
  }
  if (moved && left.nodes.length) writeUrl(true);
  shelve(left);
  change({ prompt, nodes, at, unread: null, ...(moved && { position: null, rival: null }) });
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

function goTo(at) {
  state.at = at;
  change({
    position: null,
    rival: null,
    settings: recording && !recordedStep() ? recording.run.settings : state.settings,
  });
}

/** The reader goes to a node, so the text must not run on from there. */
export function visit(at) {
  update({ playing: false });
  goTo(at);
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

/** Step along a saved run. Where the settings on show would leave its tree, take those that it went on with. */
function replayTo(index) {
  goTo(index);
  const { step, next } = recordedStep();
  if (next !== null && childWith(step.chosen) === undefined)
    change({ settings: state.nodes[childWith(next)].settings });
}

/** Append a token: the one that the engine chooses, or the reader's own. */
export function advance(token) {
  return inTurn(async () => {
    await readPrompt();
    if (!state.prompt || state.refusal || (token === undefined ? stopped() : !canTake(token))) {
      return update({ playing: false });
    }
    if (recording) return replayTo(childWith(token ?? recordedStep().step.chosen) ?? childWith(recordedStep().next));
    const node = { parent: base(), settings: state.settings };
    const request = stepRequest();
    node.id = token ?? (await ask("step", request)).chosen;
    node.facts = await factsOf(node.id, request);
    if (node.parent !== base()) return; // the reader moved meanwhile
    const index = childWith(node.id) ?? state.nodes.length;
    if (index >= state.model.limits.nodes) throw new Failure("tree", { limit: state.model.limits.nodes });
    state.nodes[index] ??= node; // a token that is already there keeps who chose it, and with what settings
    goTo(index);
  });
}

/** What a click on a candidate does. The second click of a double click would land on the next step's candidate. */
export const take = (id) => (event) => {
  if (event.detail > 1) return;
  const { nodes, at } = state;
  update({ playing: false });
  inTurn(() => nodes === state.nodes && at !== state.at && goTo(at)); // Play may have had a token under way
  advance(id);
};

/** A base model would run on to the page's limit, so Play stops at the end of each of its sentences. */
export const sentenceEnded = () => !state.model.chat && /[.!?]["”]?$/.test(state.nodes[state.at]?.facts.text ?? "");

/** Start or pause playing `what`. `step` says whether there is more. One thing plays at a time. */
export async function repeat(what, pause, step) {
  const turn = ++player;
  change({ playing: state.playing !== what && what });
  while (state.playing && turn === player) {
    if (!(await step()) && turn === player) update({ playing: false });
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

export function play() {
  return repeat("tokens", PLAY_MS, async () => {
    await advance();
    return state.prompt && !stopped() && !sentenceEnded();
  });
}

export function setSampling(changes) {
  change({ settings: { ...state.settings, sampling: { ...state.settings.sampling, ...changes } } });
}

export function setOff(off) {
  change({ settings: { ...state.settings, off } });
}

export async function save() {
  update({ saving: true, playing: false });
  await inTurn(async () => {
    await readPrompt();
    const run = currentRun();
    const nodes = run.nodes.map(({ parent, id, settings }) => ({ parent, id, settings }));
    const { page } = await post("export", { ...run, nodes });
    const href = URL.createObjectURL(new Blob([page], { type: "text/html" }));
    Object.assign(document.createElement("a"), { href, download: "nextoken-run.html" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  update({ saving: false });
}
