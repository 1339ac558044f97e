import { open } from "./actions.js";
import { memo, render } from "./dom.js";
import { frame } from "./frame.js";
import { keepingFocus, listen } from "./input.js";
import { language, t } from "./language.js";
import { darkness, theme } from "./paint.js";
import { observeStages } from "./stages/index.js";
import { update, watch } from "./state.js";
import { readLook, writeUrl } from "./url.js";

const URL_MS = 120; // browsers limit how often an address may be rewritten
let writing = 0;

const dress = memo((lang, shade) => {
  document.documentElement.lang = lang;
  document.documentElement.dataset.theme = shade;
  document.title = t("title");
});

watch(() => {
  dress(language(), theme());
  keepingFocus(() => render(document.getElementById("page"), frame()));
  observeStages();
  clearTimeout(writing);
  writing = setTimeout(writeUrl, URL_MS);
});

darkness.addEventListener("change", () => update());
addEventListener("popstate", () => {
  clearTimeout(writing);
  open();
});
listen();
update(readLook());
open();
