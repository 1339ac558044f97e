"""Between text and token ids: the tokenizer, its files, and the streaming detokenizer."""

from nextoken.text.detokenizer import TextStream
from nextoken.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
