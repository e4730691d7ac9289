"""`python -m llmft` is the `llmft` command."""

from llmft.cli import main

main()
