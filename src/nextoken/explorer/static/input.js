// The keyboard, and the tooltip that follows the pointer and the focus.

import { advance, back, play } from "./actions.js";
import { reveal, STAGES } from "./stages/index.js";
import { state, update } from "./state.js";

const SHORTCUTS = { ArrowRight: advance, ArrowLeft: back, p: play, P: play };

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
  if (event.key === "Escape") {
    showTip(null);
    update({ menu: false });
  }
  if (!state.prompt || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches("input, textarea, select")) return;
  const group = event.target.closest("[data-roving]");
  if ((group && rove(event, group)) || shortcut(event)) event.preventDefault();
}

/** Text that ends in an ellipsis is its own tooltip. */
function isCut(node) {
  const overflows = node.scrollWidth > node.clientWidth || node.scrollHeight > node.clientHeight;
  return overflows && getComputedStyle(node).textOverflow === "ellipsis";
}

function showTip(event) {
  const box = document.getElementById("tip");
  let owner = event?.target;
  while (owner && !owner.tip && !isCut(owner)) owner = owner.parentElement;
  const text =
    typeof owner?.tip === "function" ? "clientX" in event && owner.tip(event) : owner?.tip || owner?.textContent;
  box.hidden = !text;
  if (!text) return;
  box.textContent = text;
  const { left, top, width } = owner.getBoundingClientRect();
  const x = (event.clientX ?? left + width / 2) - box.offsetWidth / 2;
  const y = event.clientY ?? top;
  box.style.left = `${Math.max(Math.min(x, document.documentElement.clientWidth - box.offsetWidth - 8), 8)}px`;
  box.style.top = `${y > box.offsetHeight + 20 ? y - box.offsetHeight - 14 : y + 32}px`;
}

/** Browsers count what lies under the bar as in view. The tooltip waits for the scroll, which would hide it. */
function onFocus(event) {
  const { target } = event;
  if (!target.matches(":focus-visible")) return;
  if (target.matches("main :not(section, .card)")) {
    target.style.scrollMarginBlock = `calc(${document.querySelector(".dock").offsetHeight}px + 2rem)`;
    target.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  requestAnimationFrame(() => showTip({ target }));
}

/** If drawing removes or disables the control that has the focus, the part of the page that held it takes over. */
export function keepingFocus(draw) {
  const control = document.activeElement;
  const holders = [control.closest(".card"), control.closest("section, .dock, .rail")];
  draw();
  if (control.isConnected && !control.disabled) return;
  const holder = holders.find((one) => one?.isConnected);
  if (holder) Object.assign(holder, { tabIndex: -1 }).focus({ preventScroll: true });
}

export function listen() {
  addEventListener("keydown", onKey);
  for (const name of ["pointermove", "pointerdown"]) addEventListener(name, showTip);
  addEventListener("click", (event) => event.detail && showTip(event)); // a tap moves the focus first, which hides it
  addEventListener("focusin", onFocus);
  for (const name of ["scroll", "focusout"]) addEventListener(name, () => showTip(null), true);
}
