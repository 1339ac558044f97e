"""The paged KV cache and the prefix cache: who holds which block, and which blocks can be reused. No tensors."""
