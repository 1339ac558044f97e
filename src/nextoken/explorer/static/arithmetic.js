// Arithmetic that holds on a calculator: a printed result is computed from the operands as they are printed.

import { number } from "./language.js";

const MOST_PLACES = 8;

export const rounded = (value, places) => Number(value.toFixed(places));

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** The fewest decimal places, from `least` up, that are `enough`. */
function fewestPlaces(least, enough) {
  let places = least;
  while (places < MOST_PLACES && !enough(places)) places++;
  return places;
}

/** The places that write a number in full. */
export const placesOf = (value, least = 2) => fewestPlaces(least, (places) => rounded(value, places) === value);

/**
 * The places that operands need to give the engine's `results` to `digits` places. `compute(printed)` does the
 * arithmetic, passing each operand through `printed`.
 */
export function placesFor(compute, results, digits) {
  const show = (values) => String([values].flat().map((value) => rounded(value, digits)));
  return fewestPlaces(digits, (places) => show(compute((value) => rounded(value, places))) === show(results));
}

/** The places at which a draw is seen to fall between the ends of the chosen token's stretch. */
export function placesOfDraw(draw, start, end) {
  const between = (places) =>
    rounded(start, places) < rounded(draw, places) && rounded(draw, places) < rounded(end, places);
  return fewestPlaces(3, between);
}

export const printed = (value, places) => number(rounded(value, places), places);

/** An operand, in brackets if it is negative. */
export const operand = (value, places) =>
  rounded(value, places) < 0 ? `(${printed(value, places)})` : printed(value, places);

/** " = " if a value that has at most `places` is whole at `digits`, and otherwise " ≈ ". */
export const equals = (value, places, digits) => (rounded(value, places) === rounded(value, digits) ? " = " : " ≈ ");

/** As "0.125 × (−1.20) = −0.1500". Each operand has its own places, and the result `digits`. */
export function times([a, aPlaces], [b, bPlaces], digits) {
  const value = rounded(a, aPlaces) * rounded(b, bPlaces);
  return `${operand(a, aPlaces)} × ${operand(b, bPlaces)}${equals(value, aPlaces + bPlaces, digits)}${printed(value, digits)}`;
}
