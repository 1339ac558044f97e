"""Find GPT-2's circuit for indirect object identification (Wang et al., 2022) by path patching.

In "When Mary and John went to the store, John gave a drink to", name movers copy "Mary" to the last position, and
S-inhibition heads keep their queries off "John". Run it as: python examples/ioi_circuit.py [PROMPTS]
"""

import random
import sys

import numpy as np

import nextoken

NAMES = "Mary John Tom James Dan Martin Amy Paul Anna Sarah David Laura Mark Alice Kate Eric Lisa Peter Ryan Emily"
PLACES, THINGS = "store garden school office station", "drink ring book snack computer"
TEMPLATES = (
    "When {0} and {1} went to the {place}, {2} gave a {thing} to",
    "After {0} and {1} went to the {place}, {2} gave a {thing} to",
    "Then, {0} and {1} were working at the {place}. {2} decided to give a {thing} to",
    "Then, {0} and {1} had a lot of fun at the {place}. {2} gave a {thing} to",
)


def ioi_prompts(count):
    """Prompts, the same with three unrelated names, each right answer, and each wrong one."""
    choose, rows = random.Random(0), []
    for index in range(count):
        answer, subject, *unrelated = choose.sample(NAMES.split(), 5)
        template = choose.choice(TEMPLATES)
        words = {"place": choose.choice(PLACES.split()), "thing": choose.choice(THINGS.split())}
        order = (answer, subject, subject) if index % 2 else (subject, answer, subject)
        rows.append(
            (template.format(*order, **words), template.format(*unrelated, **words), f" {answer}", f" {subject}")
        )
    return tuple(map(list, zip(*rows, strict=True)))


def leaders(shares, count):
    """The (layer, head) of the largest shares."""
    return [divmod(index, shares.shape[1]) for index in np.argsort(-shares, axis=None)[:count].tolist()]


def show(title, shares, heads):
    print(f"{title}:", ", ".join(f"{layer}.{head} ({shares[layer, head]:.0%})" for layer, head in heads))


def main(count=100):
    model, task = nextoken.load("openai-community/gpt2"), ioi_prompts(count)

    # Only the last position matters to these paths, so each run computes one token.
    direct = model.path_patch(*task, positions=-1)
    print(f"The right name leads by {direct.baseline:.2f} logits; with unrelated names, by {direct.target:.2f}.")
    print("In brackets is the share of that lead which is lost when one path sees the unrelated names.\n")
    movers = leaders(direct.recovered, 3)
    show("Name movers (head → logits)", direct.recovered, movers)
    show("Negative name movers", direct.recovered, leaders(-direct.recovered, 2))

    queries = {}
    for layer, head in movers:
        queries.setdefault(f"blocks.{layer}.hook_q_input", []).append(head)
    inhibition = model.path_patch(*task, receivers=queries, positions=-1).recovered
    show("S-inhibition heads (head → name movers' queries)", inhibition, leaders(inhibition, 4))

    # Attribution patching estimates each head's effect over all paths, from one backward pass for each prompt.
    heads = {"hook": "attn.hook_z", "over": "heads"}
    estimate = model.sweep(*task, **heads, method="gradient").recovered
    print()
    show("Attribution patching, by size", estimate, leaders(abs(estimate), 12))
    circuit = {*movers, *leaders(inhibition, 4)}
    print(f"Those include {len(circuit & {*leaders(abs(estimate), 12)})} of the {len(circuit)} heads found above.")

    few = [column[: max(count // 20, 1)] for column in task]  # true patching takes 144 whole runs for each prompt
    true, estimate = (model.sweep(*few, **heads, method=method).recovered for method in ("patch", "gradient"))
    correlation, error = np.corrcoef(true.ravel(), estimate.ravel())[0, 1], abs(true - estimate).max()
    print(f"Against true patching on {len(few[0])} prompts: correlation {correlation:.2f}, largest error {error:.0%}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
