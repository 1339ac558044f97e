// Every number on the page is an answer from the engine: asked for now, or recorded in a saved page.

import { recording, replay } from "./recorded.js";
import { state } from "./state.js";

const REMEMBERED = 48;
const answers = new Map();

/** `code` names a message in the page's words, and `facts` fill it in. */
export class Failure extends Error {
  constructor(code, facts = {}) {
    super(code);
    this.code = code;
    this.facts = facts;
  }
}

/** An answer from the server that is not remembered. */
export async function post(route, request) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request) };
  const address = new URL(`api/${route}`, location.origin + location.pathname);
  if (state.model) address.searchParams.set("of", state.model.signature);
  const response = await fetch(address, options).catch(() => {
    throw new Failure("unreachable");
  });
  const result = await response.json().catch(() => {
    throw response.ok ? new Failure("unreachable") : new Failure("engine", { message: response.statusText });
  });
  if (!response.ok) throw new Failure("engine", result.error);
  if (result.refused) throw new Failure(result.refused, { ...result, made: state.model.title });
  return result;
}

const answer = async (route, request) => (recording ? replay : post)(route, request);

/** The answer to a question. Recent ones are remembered; in a saved page, one that was not recorded is null. */
export function ask(route, request = {}) {
  const key = route + JSON.stringify(request);
  if (!answers.has(key)) {
    answers.set(key, answer(route, request));
    answers.get(key).catch(() => answers.delete(key));
    if (answers.size > REMEMBERED) answers.delete(answers.keys().next().value);
  }
  return answers.get(key);
}

const unpacked = new Map();

/** Vectors travel as base64. The same text gives the same array, so that a canvas knows it need not be repainted. */
export function floats(text) {
  if (unpacked.size > 128) unpacked.clear();
  if (!unpacked.has(text)) unpacked.set(text, new Float32Array(bytes(text)));
  return unpacked.get(text);
}

export function bytes(text) {
  const characters = atob(text);
  const array = new Uint8Array(characters.length);
  for (let index = 0; index < array.length; index++) array[index] = characters.charCodeAt(index);
  return array.buffer;
}
