"""JSON schemas, inside a grammar worker: as a Lark grammar, and as a validator for what a grammar cannot enforce."""
