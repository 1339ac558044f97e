"""The HTTP server.

A dialect translates a request's body into a `Conversation`. A `Completion` runs that and yields events, which the
dialect translates back. `guard` and `listen` stand alone, so that the explorer can share them.
"""
