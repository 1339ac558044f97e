// Canvases hold one pixel for each number; CSS stretches them.

import { state } from "./state.js";

export const darkness = matchMedia("(prefers-color-scheme: dark)");

export const theme = () => state.theme ?? (darkness.matches ? "dark" : "light");

// Blue and orange stay apart under every common kind of colour blindness. They match --blue and --orange.
const COLOURS = {
  light: { blue: [31, 95, 191], orange: [214, 102, 8], empty: [243, 246, 251] },
  dark: { blue: [116, 174, 255], orange: [255, 166, 77], empty: [30, 37, 50] },
};

function paint(canvas, width, height, fill) {
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  fill((index, from, to, share) => {
    for (let channel = 0; channel < 3; channel++) {
      image.data[4 * index + channel] = from[channel] + (to[channel] - from[channel]) * Math.min(share, 1);
    }
    image.data[4 * index + 3] = 255;
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** Colour is full at the 97th percentile of size: a few huge components would otherwise bleach the rest. */
export function paintVector(canvas, values, shade) {
  const { blue, orange, empty } = COLOURS[shade];
  const full = values.map(Math.abs).sort()[Math.floor(0.97 * values.length)] || 1;
  paint(canvas, values.length, 1, (mix) => {
    for (const [index, value] of values.entries()) mix(index, empty, value < 0 ? orange : blue, Math.abs(value) / full);
  });
}

const MOST_PIXELS = 256;

/**
 * Attention, with masked cells left clear. Colour follows the square root, so that small weights show. In a long
 * text a pixel covers several tokens and shows the largest weight among them.
 */
export function paintAttention(canvas, rows, span, shade) {
  const { blue, empty } = COLOURS[shade];
  const group = Math.ceil(rows.length / MOST_PIXELS);
  const size = Math.ceil(rows.length / group);
  const peaks = new Float32Array(size * size).fill(-1);
  for (const [position, row] of rows.entries()) {
    const line = Math.floor(position / group) * size;
    for (let column = Math.max(position + 1 - span, 0); row && column <= position; column++) {
      const index = line + Math.floor(column / group);
      if (row[column] > peaks[index]) peaks[index] = row[column];
    }
  }
  paint(canvas, size, size, (mix) => {
    for (let index = 0; index < peaks.length; index++) {
      if (peaks[index] >= 0) mix(index, empty, blue, Math.sqrt(peaks[index]));
    }
  });
}
