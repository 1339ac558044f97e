// Every place where text overprints other text, or is cut off with no way to read it.
() => {
  const pieces = [];
  const faults = new Set();
  const name = (node) => `${node.parentElement.closest("[class]").className}: ${node.data.trim().slice(0, 30)}`;
  const walker = document.createTreeWalker(document.getElementById("page"), NodeFilter.SHOW_TEXT);
  const range = document.createRange();
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const owner = node.parentElement;
    if (!node.data.trim() || owner.closest("textarea") || !owner.checkVisibility({ visibilityProperty: true })) continue;
    const { fontSize, writingMode } = getComputedStyle(owner);
    range.selectNodeContents(node);
    for (const rect of range.getClientRects()) {
      // A line's box is taller than its letters.
      const slack = ((writingMode === "horizontal-tb" ? rect.height : rect.width) - 0.8 * parseFloat(fontSize)) / 2;
      const [x, y] = writingMode === "horizontal-tb" ? [0, slack] : [slack, 0];
      let box = { left: rect.left + x, right: rect.right - x, top: rect.top + y, bottom: rect.bottom - y };
      let layer = null; // what scrolls or floats as one
      for (let holder = owner; holder !== document.body; holder = holder.parentElement) {
        const style = getComputedStyle(holder);
        if (style.overflowX === "auto" || holder.matches(".dock, .sentence")) {
          layer = holder;
          break;
        }
        if (style.overflowX === "visible" && !holder.matches(".card, #page")) continue;
        const edge = holder.getBoundingClientRect();
        const cut = Math.max(edge.left - box.left, box.right - edge.right, edge.top - box.top, box.bottom - edge.bottom) > 1;
        if (cut && style.textOverflow !== "ellipsis") faults.add(`cut: ${name(node)}`);
        box = {
          left: Math.max(box.left, edge.left),
          right: Math.min(box.right, edge.right),
          top: Math.max(box.top, edge.top),
          bottom: Math.min(box.bottom, edge.bottom),
        };
      }
      pieces.push({ ...box, node, layer });
    }
  }
  pieces.sort((a, b) => a.top - b.top);
  for (const [index, a] of pieces.entries()) {
    for (let next = index + 1; pieces[next]?.top < a.bottom - 1; next++) {
      const b = pieces[next];
      const shared = Math.min(Math.min(a.right, b.right) - Math.max(a.left, b.left), b.bottom - b.top);
      if (a.layer === b.layer && a.node !== b.node && shared > 1) faults.add(`${name(a.node)} | ${name(b.node)}`);
    }
  }
  if (document.documentElement.scrollWidth > innerWidth) faults.add("the page scrolls sideways");
  return [...faults];
};
