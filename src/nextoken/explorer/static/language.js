// Words and numbers in the reader's language.

import { state } from "./state.js";
import { en } from "./words/en.js";
import { es } from "./words/es.js";

const WORDS = { en, es };
const formats = new Map();

const preferred = navigator.languages.map((tag) => tag.slice(0, 2)).find((code) => code in WORDS);

export const language = () => state.language ?? preferred ?? "en";

/** A message's pieces. Each {name} becomes that fact, which may be an element; {name|one|many} agrees with a count. */
export function say(key, facts = {}) {
  return WORDS[language()][key].split(/\{(.+?)\}/).map((piece, index) => {
    if (index % 2 === 0) return piece;
    const [name, one, many] = piece.split("|");
    if (one !== undefined) return facts[name] === 1 ? one : many;
    return typeof facts[name] === "number" ? number(facts[name]) : facts[name];
  });
}

export const t = (key, facts) => say(key, facts).join("");

function format(value, options) {
  const key = language() + JSON.stringify(options);
  if (!formats.has(key)) formats.set(key, new Intl.NumberFormat(language(), options));
  return formats.get(key).format(value).replace("-", "−");
}

const places = (digits) => ({ minimumFractionDigits: digits, maximumFractionDigits: digits });

export const number = (value, digits = 0) => (value === null ? "−∞" : format(value, places(digits)));

export const signed = (value, digits = 2) => format(value, { ...places(digits), signDisplay: "exceptZero" });

export const compact = (value) => format(value, { notation: "compact", compactDisplay: "long" });

/** A share that is neither nothing nor everything never reads as 0% or 100%. */
export function percent(share, digits = 1) {
  const least = 10 ** -(digits + 2);
  const plain = (value) => format(value, { style: "percent", ...places(digits) });
  if (share > 0 && share < least / 2) return `<${plain(least)}`;
  return share < 1 && share >= 1 - least / 2 ? `>${plain(1 - least)}` : plain(share);
}

export function explain(failure) {
  return failure.code ? t(`error.${failure.code}`, failure.facts) : t("error.engine", { message: failure.message });
}
