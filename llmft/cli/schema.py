"""Print the config's JSON Schema, for an editor's completion."""

import argparse

from llmft.config.schema import JSON_SCHEMA


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Save it as FILE, and start the config with the line `# yaml-language-server: $schema=FILE`."


def run(arguments: argparse.Namespace) -> int:
    print(JSON_SCHEMA.read_text(encoding="utf-8"), end="")
    return 0
