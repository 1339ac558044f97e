"""Embeddings and reranking: texts become ordinary requests to the engine, and their outputs are pooled."""
