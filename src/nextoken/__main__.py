"""`python -m nextoken` runs the `nextoken` command."""

from nextoken.cli import main

main()
