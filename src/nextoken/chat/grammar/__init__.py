"""Constrained decoding (structured output): a schema, a regex or tools as a grammar that masks logits."""
