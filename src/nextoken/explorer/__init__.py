"""The explorer: one page that follows a token through the model. `app` serves it, and `export` saves it with a run."""
