"""Replies with a shape: JSON schemas, regular expressions and tool calls."""
