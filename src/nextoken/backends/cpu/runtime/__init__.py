"""Running a compiled plan: a step's tables, its memory, and the thread pool."""
