"""Print the config's JSON Schema, for an editor's completion."""

import argparse

from llmft.config.json_schema import json_schema_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Save it as FILE, and start the config with the line `# yaml-language-server: $schema=FILE`."


def run(arguments: argparse.Namespace) -> int:
    print(json_schema_text(), end="")
    return 0
