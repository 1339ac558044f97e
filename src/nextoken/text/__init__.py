"""Between text and ids: the tokenizer, chat templates, and decoding a reply as it arrives."""

from nextoken.text.detokenizer import TextStream
from nextoken.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
