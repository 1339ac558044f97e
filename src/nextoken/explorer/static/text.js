// A model's text, made readable: as single tokens, and as running text.

const NAMED = { "\n": "↵", "\t": "⇥", "\r": "\\r" };
const CONTROLS = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;
const UNSEEN = /(?! )[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufefc]/;

const written = (character) => NAMED[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;

/** A token's text with its invisible characters written out, and a ring under an accent that has no letter. */
export const visible = (text) => text.replace(UNSEEN, written).replace(/^\p{M}/u, "◌$&");

/** For a tooltip or a label. Right-to-left text is isolated, or it would reorder the numbers around it. */
export function plain(text) {
  const shown = visible(text).replaceAll(" ", "·");
  return RIGHT_TO_LEFT.test(shown) ? `\u2068${shown}\u2069` : shown;
}

/** The engine writes a byte that is only part of a character as \xf0. */
function bytesOf(text) {
  const pieces = text.split(/\\x([89a-f][0-9a-f])/);
  const encoder = new TextEncoder();
  return Uint8Array.from(
    pieces.flatMap((piece, index) => (index % 2 ? parseInt(piece, 16) : [...encoder.encode(piece)])),
  );
}

/** What each token adds to running text. A character that takes several tokens comes with the last of them. */
export function running(tokens) {
  const decoder = new TextDecoder();
  return tokens.map(({ text }, index) =>
    decoder.decode(bytesOf(text), { stream: index < tokens.length - 1 }).replace(CONTROLS, written),
  );
}
