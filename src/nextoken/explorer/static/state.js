// Everything that the page remembers, and what follows from it. `url.js` keeps it in the address.

export const ROOT = -1; // the node that stands for the prompt

export const state = {
  model: null,
  language: null, // null follows the browser, as it does for the theme
  theme: null,
  text: "", // as typed
  chat: false,
  prompt: null, // the last text that the engine accepted: {text, chat, tokens}
  unread: null, // while there is no prompt: the run that was opened, which waits for the engine
  refusal: null, // why it did not accept what is typed
  nodes: [], // the tree of generated tokens: {parent, id, settings, facts}; a parent comes before its children
  at: ROOT,
  settings: null,
  position: null, // the token on show in stage 2; null is the last
  layer: 0,
  head: 0,
  rival: null, // of "why not this one?": a token id, or a typed word
  hand: null, // {vector, matrix}
  training: null, // {text, rate, steps}; null while the lesson shows its example
  context: null, // {question, note, asked}; likewise
  guess: null, // which of the training lesson's predictions is on show
  answer: null, // and which token of the context lesson's answer
  playing: false, // or what is playing: "tokens" or "training"
  menu: false, // on a small screen: whether the rail is pulled down
  saving: false,
  working: 0, // actions that are waiting for the engine
  failure: null,
  notice: null, // what is wrong with the link that was opened: {code, facts}
};

const listeners = [];
let pending = false;

export function watch(listener) {
  listeners.push(listener);
}

/** Change the state. Listeners hear of it once, however many changes one event makes. */
export function update(changes = {}) {
  Object.assign(state, changes);
  if (pending) return;
  pending = true;
  queueMicrotask(() => {
    pending = false;
    for (const listener of listeners) listener();
  });
}

/** The run: all that a link holds, and all that a saved page is made from. */
export function currentRun() {
  const { prompt, unread, settings, hand, training, context } = state;
  const { layer, head, position, rival, guess, answer, language, theme } = state;
  const { text, chat } = prompt ?? unread;
  const { nodes, at } = prompt ? state : unread;
  const view = { layer, head, position, rival, guess, answer, language, theme };
  return { text, chat, nodes, at, settings, hand, training, context, view };
}

/** One string for a text and the way that it is read. */
export const textKey = ({ text, chat }) => `${Number(chat)}${text}`;

/** Whether two settings make the same choices. */
export function alike(...both) {
  const [a, b] = both.map(({ sampling, off }) => JSON.stringify([sampling, off.toSorted()]));
  return a === b;
}

/** The indices of the nodes from the prompt to `index`. */
export function lineTo(index, nodes = state.nodes) {
  const line = [];
  for (let at = index; at !== ROOT; at = nodes[at].parent) line.push(at);
  return line.reverse();
}

export function childrenOf(index) {
  return [...state.nodes.keys()].filter((child) => state.nodes[child].parent === index);
}

/** The node whose next token is on show. Nothing follows an end token, so there it is the step that chose it. */
export function base() {
  const node = state.nodes[state.at];
  return node?.facts.end ? node.parent : state.at;
}

/** The tokens that the model reads for the step on show. */
export function tokens() {
  return [...state.prompt.tokens, ...lineTo(base()).map((index) => state.nodes[index].facts)];
}

/** What names one forward pass to the engine. */
export function pass(off = state.settings.off, index = base(), { prompt, nodes } = state) {
  return { prompt: prompt.tokens.map((token) => token.id), reply: lineTo(index, nodes).map((at) => nodes[at].id), off };
}

export function stepRequest(settings = state.settings, ...where) {
  return { ...pass(settings.off, ...where), sampling: settings.sampling };
}
