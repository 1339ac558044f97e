"""Time tracing and patching on GPT-2 beside TransformerLens, in float32 on the same threads."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import product

import numpy as np

import nextoken
from bench.stats import figure, interleave, markdown_table, seconds

MODEL = "openai-community/gpt2"
TOKENS, NEW_TOKENS = 128, 32
MIDDLE = 6  # the layer whose input is kept for a data set
BATCHES = (1, 4, 8, 16, 32, 64)
STEERED = "blocks.6.hook_resid_pre"
# The prompts differ from their second token on, so hardly any run of the sweep can be skipped.
SOURCE, PROMPT = (
    f"When {names} went to the store, John gave a drink to" for names in ("Mary and John", "Anna and John")
)
TOKEN, OTHER = " Mary", " Anna"

Work = dict[str, Callable[[], np.ndarray]]  # by case; each gives a result that the engines must agree on


class Inputs:
    def __init__(self, model: nextoken.Model) -> None:
        random = np.random.default_rng(0)
        self.ids = random.integers(1000, 20000, TOKENS).tolist()
        self.vector = random.normal(size=model.architecture.width).astype(np.float32)
        self.prompt, self.source = model.encode(PROMPT), model.encode(SOURCE)
        self.token, self.other = model.encode(TOKEN + OTHER)


def ours(model: nextoken.Model, given: Inputs) -> Work:
    """Tapped and patched runs take nothing from the prefix cache, so repeating one spares it no work."""

    def steered() -> np.ndarray:
        patches = {STEERED: nextoken.steer(given.vector)}
        return np.array(model.generate(given.prompt, max_tokens=NEW_TOKENS, ignore_end=True, patches=patches).ids)

    return {
        "residuals": lambda: model.trace(given.ids, "*.hook_resid_*")["blocks.11.hook_resid_post"],
        "sweep": lambda: model.sweep(given.prompt, given.source, given.token, given.other).scores,
        "steering": steered,
    }


def theirs(lens, given: Inputs) -> Work:
    import torch
    from transformer_lens import patching

    ids, prompt, source = (torch.tensor([tokens]) for tokens in (given.ids, given.prompt, given.source))
    vector = torch.from_numpy(given.vector)

    def residuals() -> np.ndarray:
        _, cache = lens.run_with_cache(ids, names_filter=lambda name: ".hook_resid_" in name)
        return cache["blocks.11.hook_resid_post"][0].numpy()

    def difference(logits):
        return logits[..., -1, given.token] - logits[..., -1, given.other]

    def source_stream():
        return lens.run_with_cache(source, names_filter=lambda name: name.endswith(".hook_resid_pre"))[1]

    def sweep() -> np.ndarray:
        return patching.get_act_patch_resid_pre(lens, prompt, source_stream(), lambda x: difference(x)[0]).numpy()

    def sweep_by_hand() -> np.ndarray:
        """As an expert would: a layer's positions in one batch, from that layer on, with two rows of the head."""
        plain = lens.run_with_cache(prompt, names_filter=lambda name: name.endswith(".hook_resid_pre"))[1]
        copied, rows, layers = source_stream(), [], lens.cfg.n_layers
        own = torch.eye(prompt.shape[1], dtype=torch.bool)[:, :, None]
        direction = lens.W_U[:, given.token] - lens.W_U[:, given.other]

        def read_and_stop(stream, hook) -> None:
            rows.append(lens.ln_final(stream[:, -1:])[:, 0] @ direction)
            raise StopIteration

        with lens.hooks([(f"blocks.{layers - 1}.hook_resid_post", read_and_stop)]):
            for layer in range(layers):
                name = f"blocks.{layer}.hook_resid_pre"
                with suppress(StopIteration):
                    lens(torch.where(own, copied[name], plain[name]), start_at_layer=layer)
        return torch.stack(rows).numpy()

    def steered() -> np.ndarray:
        with lens.hooks([(STEERED, lambda value, hook: value + vector)]):
            options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
            return lens.generate(prompt, max_new_tokens=NEW_TOKENS, **options)[0, prompt.shape[1] :].numpy()

    work = {"residuals": residuals, "sweep": sweep, "steering": steered}
    with suppress(NotImplementedError):  # not every kind of model can start at a layer
        lens(torch.zeros(1, 1, lens.cfg.d_model), start_at_layer=1)
        work["sweep by hand"] = sweep_by_hand
    return work


def peers(threads: int) -> Iterator[tuple[str, object]]:
    """Each kind of model that the installed release has. HookedTransformer was removed in release 4."""
    os.environ["TQDM_DISABLE"] = "1"
    import torch
    import transformer_lens
    import transformers
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    bridge = TransformerBridge.boot_transformers(MODEL, device="cpu")
    bridge.enable_compatibility_mode(no_processing=True)
    yield "TransformerBridge", bridge
    if version("transformer-lens").startswith("3."):
        weights = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        options = {"hf_model": weights, "tokenizer": bridge.tokenizer, "device": "cpu"}
        yield "HookedTransformer", transformer_lens.HookedTransformer.from_pretrained_no_processing("gpt2", **options)


def milliseconds(work: Callable[[], object]) -> float:
    time.sleep(0.12)  # the last contender's threads stop spinning
    return 1000 * seconds(work)


def race(work: Work, rounds: int) -> dict[str, str]:
    """Each engine's time, and nextoken's lead over the fastest peer whose result agrees with its own."""
    wanted, results = work["nextoken"](), {}

    def keep(name: str) -> None:
        results[name] = work[name]()

    times = interleave({name: partial(milliseconds, partial(keep, name)) for name in work}, rounds)
    agreeing = [name for name in work if np.allclose(results[name], wanted, rtol=1e-3, atol=1e-2)]
    cells = {name: str(times[name]) + " (another result)" * (name not in agreeing) for name in work}
    if best := min((times[name].median for name in agreeing if name != "nextoken"), default=None):
        cells["faster by"] = f"{figure(best / times['nextoken'].median)}x"
    return cells


def beside_peers(model: nextoken.Model, given: Inputs, lenses: dict[str, object], cases: list[str], rounds: int) -> str:
    own, rows = ours(model, given), []
    others = {name: theirs(lens, given) for name, lens in lenses.items()}
    columns = ["nextoken", *others, "faster by"]
    for other in others.values():
        other["residuals"]()  # to warm up
    for case in cases:
        work = {"nextoken": own[case.removesuffix(" by hand")]}
        work |= {name: other[case] for name, other in others.items() if case in other}
        cells = race(work, rounds)
        rows.append([case, *(cells.get(column, "-") for column in columns)])
    return markdown_table(["ms", *columns], rows)


def data_set(count: int) -> list[list[int]]:
    """Texts of log-normal length, as sentences and paragraphs are: 4 to 256 tokens, with a median of 24."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(24), 0.9, count), 4, 256).astype(int)
    return [random.integers(1000, 20000, length).tolist() for length in lengths]


def their_residuals(lens, texts: list[list[int]], batch: int, by_length: bool) -> np.ndarray:
    """Each text's mean residual. Padding goes on the right, where a causal model needs no mask for it."""
    import torch

    order = sorted(range(len(texts)), key=lambda index: len(texts[index]) * by_length)
    means = np.empty((len(texts), lens.cfg.d_model), np.float32)
    for first in range(0, len(texts), batch):
        chosen = order[first : first + batch]
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(texts[index]) for index in chosen], batch_first=True)
        for index, stream in zip(chosen, lens(padded, stop_at_layer=MIDDLE).numpy(), strict=True):
            means[index] = stream[: len(texts[index])].mean(0)
    return means


def over_a_data_set(model: nextoken.Model, others: dict[str, object], count: int) -> str:
    """One run each. A peer's batch size is its fastest on the first texts, in the given order and sorted by length."""
    texts, name = data_set(count), f"blocks.{MIDDLE}.hook_resid_pre"

    def own(texts: list[list[int]]) -> np.ndarray:
        return np.stack([trace[name].mean(0) for trace in model.trace_many(texts, name, logits=None)])

    own(texts[:4])  # to warm up
    work = {"nextoken": partial(own, texts)}
    for (kind, lens), by_length in product(others.items(), (False, True)):
        # Sorted, a batch is of neighbours among all the texts, so the trial takes a run of them.
        trial = sorted(texts, key=len)[2 * count // 3 :][: BATCHES[-1]] if by_length else texts[: BATCHES[-1]]
        best = min(BATCHES, key=lambda batch: seconds(partial(their_residuals, lens, trial, batch, by_length)))
        label = f"{kind}, batches of {best}{', sorted by length' * by_length}"
        work[label] = partial(their_residuals, lens, texts, best, by_length)
    results, rows = {}, []
    for label, run in work.items():
        taken = milliseconds(lambda label=label, run=run: results.update({label: run()})) / 1000
        np.testing.assert_allclose(results[label], results["nextoken"], rtol=1e-3, atol=1e-2)
        rows.append((label, taken))
    cells = ([label, figure(taken), f"{figure(taken / rows[0][1])}x"] for label, taken in rows)
    return markdown_table([f"{count:,} texts, {sum(map(len, texts)):,} tokens", "s", "nextoken's lead"], cells)


def cost_of_looking(model: nextoken.Model, given: Inputs, rounds: int) -> str:
    work = {
        "logits of 128 tokens": lambda: model.logits(given.ids),
        "traced, no taps": lambda: model.trace(given.ids, []),
        "all residuals": lambda: model.trace(given.ids, "*.hook_resid_*"),
        "all attention patterns": lambda: model.trace(given.ids, "*.hook_pattern"),
        "everything": lambda: model.trace(given.ids),
    }
    for run in work.values():
        run()
    times = interleave({name: partial(milliseconds, run) for name, run in work.items()}, rounds)
    plain = next(iter(times.values())).median
    rows = [[name, str(taken), f"{taken.median / plain - 1:+.1%}"] for name, taken in times.items()]
    return markdown_table(["", "ms", "over plain"], rows)


def main() -> None:
    cases = ["residuals", "sweep", "sweep by hand", "steering"]
    parser = argparse.ArgumentParser("python -m bench.tracing", description=__doc__)
    everything = ["looking", *cases, "data set"]
    parser.add_argument("--cases", nargs="+", choices=everything, default=everything)
    parser.add_argument("--texts", type=int, default=2000, help="in the data set")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model = nextoken.load(MODEL, threads=options.threads, speculate=False)
    given = Inputs(model)
    if "looking" in options.cases:
        print(cost_of_looking(model, given, 3 * options.rounds), end="\n\n", flush=True)
    lenses = dict(peers(options.threads)) if set(options.cases) - {"looking"} else {}
    if chosen := [case for case in cases if case in options.cases]:
        print(beside_peers(model, given, lenses, chosen, options.rounds), end="\n\n", flush=True)
    if "data set" in options.cases:
        print(over_a_data_set(model, lenses, options.texts))


if __name__ == "__main__":
    main()
