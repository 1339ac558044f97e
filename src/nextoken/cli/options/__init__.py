"""The options that commands share, in groups.

A command takes a whole group as one parameter, such as `loader: ModelOptions`; `registration.py` spreads it into flags.
"""
