"""Conversations: messages to a prompt, a reply to its text and tool calls, and the grammars that constrain it."""
