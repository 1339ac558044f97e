"""Models that are built another way: the page says how, and its numbers are still the engine's."""

import numpy as np
import pytest
from support.explorer import served
from support.tiny import write_tiny

import nextoken
from nextoken.explorer.export import save_page

TEXT = "a dog"
DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
KINDS = {
    "gpt2": ({"num_key_value_heads": ..., "intermediate_size": ...}, "row 4 of a second learned table"),
    "gpt_neox": ({"num_key_value_heads": ..., "hidden_size": 48, "num_attention_heads": 3}, "side by side"),
    "gemma3_text": ({"sliding_window": 3, "head_dim": 16}, "sees only the last 3 tokens"),
    "lfm2": ({"full_attn_idxs": [1], "block_multiple_of": 12}, "It uses a short convolution"),
    "qwen3_5_text": ({"layer_types": ["linear_attention", "full_attention"], "head_dim": 24, **DELTA}, "gated delta"),
    "granite": ({"logits_scaling": 8.0}, "multiplies every sum by 0.125."),
    "gemma2": ({"head_dim": 16, "final_logit_softcapping": 2.5}, "2.5 × tanh(score ÷ 2.5)"),
    "olmo2": ({}, "normalises what comes out of each half"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_describes_the_model(visit, tmp_path, kind):
    settings, phrase = KINDS[kind]
    model = nextoken.load(write_tiny(tmp_path / kind, kind, **settings), backend="reference")
    save_page(model, TEXT, tmp_path / "run.html", max_tokens=1)
    with served(model) as address:
        reader = visit(address, text=TEXT, layer=0).go("blocks")
        reader.rest()
        assert phrase in reader.text("main")
        reader.shows(".lens .figure", model.lens(TEXT).probs[1:].max(1))

        reader.click(".head-grid [aria-label='Block 1, head 2']")
        reader.generate()
        name, patches = "blocks.1.attn.hook_pattern", {"blocks.1.attn.hook_z": nextoken.zero_head(2)}
        trace = model.trace(TEXT, name, patches, max_tokens=1)
        pattern = trace[name][2]
        reader.shows(".weights span:not(:empty)", pattern[pattern > 0])
        reader.go("scores").shows(".head-rows li .figure", np.sort(trace.logits[-1])[:-8:-1])
        reader.go("cache").page.wait_for_selector(".timing")
        assert reader.texts(".timing.on .token") == reader.texts(".timing.off .token")
        reader.page.close()  # before its server goes: stages out of sight may still be fetching
