"""Find GPT-2's induction heads: those that, on seeing a token again, look at what followed it the first time."""

import numpy as np

import nextoken
from nextoken.sampling import softmax

model = nextoken.load("openai-community/gpt2")

# Random tokens, twice over. The second half can only be predicted by copying.
LENGTH = 40
once = np.random.default_rng(0).integers(1000, 20000, LENGTH).tolist()
ids = [model.tokenizer.start_id, *once, *once]
repeats = np.arange(LENGTH + 1, 2 * LENGTH)

trace = model.trace(ids, taps="blocks.*.attn.hook_pattern")
patterns = np.stack(list(trace.values()))  # [layer, head, from, to]
scores = patterns[:, :, repeats, repeats - LENGTH + 1].mean(-1)

print("head   attention to the token that came next")
for layer, head in sorted(np.argwhere(scores > 0.4).tolist(), key=lambda at: -scores[*at]):
    print(f"{f'{layer}.{head}':<6} {scores[layer, head]:.2f}")


def copied(patches):
    """The mean probability of the right token, in the second half."""
    probs = softmax(model.trace(ids, [], patches).logits)
    return probs[repeats, np.array(ids)[repeats + 1]].mean()


# Looking there does not prove that they matter. Ablating them does.
heads = {layer: np.flatnonzero(row > 0.4) for layer, row in enumerate(scores) if row.max() > 0.4}
patches = {f"blocks.{layer}.attn.hook_z": nextoken.zero_head(found) for layer, found in heads.items()}
print(f"\nProbability of the repeated token: {copied({}):.2f} with these heads, {copied(patches):.2f} without.")
