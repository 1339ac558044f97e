// A saved page carries the engine's answers with it. `export.py` writes them.

const holder = document.getElementById("recording");

export const recording = holder && JSON.parse(holder.textContent);

export const recordedStep = (reply) => recording.steps[reply.join()];

const ROUTES = {
  model: () => recording.model,
  tokens: () => recording.prompt,
  timing: () => recording.timing,
  hand: () => recording.hand,
  step: ({ reply }) => recordedStep(reply)?.step,
  inside: ({ reply }) => recordedStep(reply)?.inside,
  why: ({ reply }) => recordedStep(reply)?.why,
  token: ({ id, position }) => recording.tokens[`${id}@${position}`],
  attention({ reply, off, layer, heads }) {
    const { line, start, layers } = recording.attention;
    if (String(off) !== String(recording.attention.off) || !reply.every((id, index) => id === line[index])) return null;
    return { start, maps: heads.map((head) => layers[layer][head]) };
  },
};

export const replay = (route, request) => ROUTES[route](request) ?? null;
