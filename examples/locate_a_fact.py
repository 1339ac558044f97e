"""Locate a fact in GPT-2: copy one value at a time from a run about France into a run about Italy."""

import nextoken

model = nextoken.load("openai-community/gpt2")
france, italy = (f"The capital of Spain is Madrid. The capital of {country} is" for country in ("France", "Italy"))

sweep = model.sweep(italy, source=france, token=" Paris", other=" Rome")
print(f"Paris over Rome, in logits: {sweep.baseline:+.1f} for Italy, {sweep.target:+.1f} for France.")
print("The share of that which one copied position of the residual stream recovers:\n")
print("layer" + "".join(f"{token:>9}" for token in sweep.columns[-4:]))
for layer, shares in zip(sweep.layers, sweep.recovered, strict=True):
    print(f"{layer:>5}" + "".join(f"{share:z9.2f}" for share in shares[-4:]))

# The fact leaves the country's token and reaches the last one. Which heads carry it?
shares = model.sweep(italy, france, " Paris", " Rome", hook="attn.hook_z", over="heads").recovered
source, patches = model.trace(france, "*.hook_z"), {}
print()
for layer, row in enumerate(shares):
    if heads := [head for head, share in enumerate(row) if share > 0.1]:
        print(f"layer {layer}:", ", ".join(f"head {head} recovers {row[head]:.0%}" for head in heads))
        patches[f"blocks.{layer}.attn.hook_z"] = nextoken.copy_from(source, heads=heads)

before, after = model.predict(italy), model.predict(italy, patches=patches)
print(f"\n{italy} … {before.text!r}; with those heads copied, {after.text!r}")
