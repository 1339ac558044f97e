"""What the page starts from: facts about the model, and a prompt's tokens."""

from nextoken.architecture import Attention, Block, GatedDelta, ShortConvolution
from nextoken.errors import PromptError
from nextoken.explorer import by_hand, questions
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
        "chat": info["chat_template"],
        "words": _words(lab),
        "limits": {
            "characters": questions.PROMPT_CHARACTERS,
            "reply": questions.REPLY_TOKENS,
            "nodes": questions.TREE_NODES,
            "all_heads": questions.ALL_HEADS_TOKENS,
        },
        "examples": [typed.model_dump() for typed in examples],
        "settings": {"sampling": sampling.model_dump(), "off": []},
        "hand": {"text": by_hand.TEXT, "words": by_hand.WORDS, **by_hand.START.model_dump()},
    }


def tokens(lab: Lab, typed: Typed) -> Answer:
    """A prompt that cannot be used is an answer, not an error: the page words the reason in its reader's language."""
    model = lab.model
    if word := _unknown_word(lab, typed.text):
        return {"refused": "word", "word": word[:40], "words": " ".join(_words(lab) or ())}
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


def _words(lab: Lab) -> list[str] | None:
    """The toy's whole vocabulary. Other models can spell anything."""
    return [lab.text(token).strip() for token in range(lab.model.tokenizer.size)] if lab.is_toy else None


def _unknown_word(lab: Lab, text: str) -> str | None:
    words = _words(lab)
    return next((word for word in text.split() if word not in words), None) if words else None
