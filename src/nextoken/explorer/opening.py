"""What the page starts from: facts about the model, and a prompt's tokens."""

from nextoken.architecture import Attention, Block, GatedDelta, ShortConvolution
from nextoken.errors import PromptError
from nextoken.explorer import by_hand, context, questions, training
from nextoken.explorer.lab import Answer, Lab
from nextoken.explorer.questions import Choosing, Typed
from nextoken.sampling import Sampling

# The default model answers each of these sensibly and ends by itself. The page opens on the first.
EXAMPLES = (
    Typed(text="I made coffee this morning and completely", chat=False),
    Typed(text="What do bees make? Answer in one sentence.", chat=True),
    Typed(text="Translate to English: El gato es negro.", chat=True),
)
TOY_EXAMPLES = (Typed(text="Explain RAG", chat=False),)

_MIXERS = {ShortConvolution: "conv", GatedDelta: "delta"}
_FACTS = ("width", "context", "parameters", "tied", "backend", "precision", "cache_bytes_per_token")


def describe(lab: Lab) -> Answer:
    model, shape, info = lab.model, lab.model.architecture, lab.model.info()
    examples = [one for one in (TOY_EXAMPLES if lab.is_toy else EXAMPLES) if info["chat_template"] or not one.chat]
    rotary = any(isinstance(block.mixer, Attention) and block.mixer.rotary for block in shape.blocks)
    sampling = Choosing.showing(Sampling.resolve(model.request.default_penalty))
    return {name: info[name] for name in _FACTS} | {
        "name": model.name,
        "title": lab.title,
        "signature": lab.signature,
        "vocabulary": model.tokenizer.size,
        "rows": shape.vocabulary,
        "layers": list(map(_block, shape.blocks)),
        "layout": shape.layout,
        "positions": shape.positions or ("rotary" if rotary else None),
        "logit_scale": shape.logit_scale,
        "logit_cap": shape.logit_cap,
        "chat": info["chat_template"],
        "words": lab.words,
        "limits": {
            "characters": questions.PROMPT_CHARACTERS,
            "reply": questions.REPLY_TOKENS,
            "nodes": questions.TREE_NODES,
            "all_heads": questions.ALL_HEADS_TOKENS,
            "steps": questions.TRAINING_STEPS,
        },
        "examples": [typed.model_dump() for typed in examples],
        "settings": {"sampling": sampling.model_dump(), "off": []},
        "hand": {"text": by_hand.TEXT, "words": by_hand.WORDS, **by_hand.START.model_dump()},
        "training": {language: example.model_dump() for language, example in training.EXAMPLES.items()},
        "rates": questions.RATES,
        "context_example": (context.TOY_EXAMPLE if lab.is_toy else context.EXAMPLE).model_dump(),
        "taught": {"sentences": context.TOY_SENTENCES, "steps": context.TOY_STEPS} if lab.is_toy else None,
    }


def tokens(lab: Lab, typed: Typed) -> Answer:
    """A prompt that cannot be used is an answer, not an error: the page words the reason in its reader's language."""
    model = lab.model
    if unknown := lab.unknown_word(typed.text):
        return {"refused": "word", **unknown}
    try:
        ids = model.chat_prompt(typed.text) if typed.chat else model.encode(typed.text)
    except PromptError as error:
        return {"refused": "engine", "message": str(error)}
    if len(ids) > (limit := min(questions.PROMPT_TOKENS, model.context)):
        return {"refused": "tokens", "count": len(ids), "limit": limit}
    if not ids and model.tokenizer.start_id is None:
        return {"refused": "empty"}
    return spelled(lab, model.request.prompt(ids))


def spelled(lab: Lab, ids: list[int]) -> Answer:
    added = lab.model.tokenizer.inner.get_added_tokens_decoder()
    special = {token for token, form in added.items() if form.special}
    return {"tokens": [{"id": token, "text": lab.text(token), "special": token in special} for token in ids]}


def _block(block: Block) -> Answer:
    if isinstance(block.mixer, Attention):
        return {"kind": "attention", "heads": block.mixer.heads, "window": block.mixer.window}
    return {"kind": _MIXERS[type(block.mixer)], "heads": 0, "window": None}
