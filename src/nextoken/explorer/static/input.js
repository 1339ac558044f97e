// The keyboard, and the tooltip that follows the pointer and the focus.

import { advance, back, play } from "./actions.js";
import { reveal, STAGES } from "./stages/index.js";
import { state } from "./state.js";

const SHORTCUTS = { ArrowRight: advance, ArrowLeft: back, p: play };

function rove(event, group) {
  const items = [...group.querySelectorAll("[tabindex]")];
  const columns = Number(group.dataset.roving) || 1;
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  const index = { Home: 0, End: items.length - 1 }[event.key] ?? items.indexOf(event.target) + moves[event.key];
  if (Number.isNaN(index)) return false;
  items[index]?.focus();
  return true;
}

function shortcut({ key }) {
  const stage = STAGES["1234567890".indexOf(key)];
  if (stage) reveal(stage.name);
  else SHORTCUTS[key]?.();
  return stage || key in SHORTCUTS;
}

function onKey(event) {
  if (event.key === "Escape") showTip(null);
  if (!state.prompt || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches("input, textarea, select")) return;
  const group = event.target.closest("[data-roving]");
  if ((group && rove(event, group)) || shortcut(event)) event.preventDefault();
}

function showTip(event) {
  const box = document.getElementById("tip");
  let owner = event?.target;
  while (owner && !owner.tip) owner = owner.parentElement;
  const text = typeof owner?.tip === "function" ? "clientX" in event && owner.tip(event) : owner?.tip;
  box.hidden = !text;
  if (!text) return;
  box.textContent = text;
  const { left, top, width } = owner.getBoundingClientRect();
  const x = (event.clientX ?? left + width / 2) - box.offsetWidth / 2;
  const y = event.clientY ?? top;
  box.style.left = `${Math.max(Math.min(x, document.documentElement.clientWidth - box.offsetWidth - 8), 8)}px`;
  box.style.top = `${y > box.offsetHeight + 20 ? y - box.offsetHeight - 14 : y + 32}px`;
}

export function listen() {
  addEventListener("keydown", onKey);
  for (const name of ["pointermove", "pointerdown", "focusin"]) addEventListener(name, showTip);
  for (const name of ["scroll", "focusout"]) addEventListener(name, () => showTip(null), true);
}
