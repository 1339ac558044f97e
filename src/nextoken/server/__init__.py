"""The OpenAI-compatible server. `guard` and `listen` stand alone, so that the explorer can share them."""
