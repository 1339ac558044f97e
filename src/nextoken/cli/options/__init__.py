"""The options that commands share, in groups.

A command takes a whole group as one parameter, such as `loader: ModelOptions`; `registration.py` spreads it into flags.
"""

from nextoken.cli.options.flags import Json as Json
from nextoken.cli.options.model import ModelOptions as ModelOptions
