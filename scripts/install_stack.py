#!/usr/bin/env python
"""Installs llmft's current stack into this environment. It ships as `llmft-install`, and needs no other package."""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path


def main() -> int:
    argparse.ArgumentParser(prog="llmft-install", description=__doc__).parse_args()
    spec = importlib.util.find_spec("llmft")
    if spec is None or spec.origin is None:
        sys.exit("error: llmft is not in this environment; run `pip install --no-deps` on its wheel or git URL first.")
    # In a wheel, or in a clone.
    lock = next(filter(Path.exists, (folder / "requirements.lock" for folder in Path(spec.origin).parents)))
    with_uv = ["uv", "pip", "install", "--python", sys.executable]
    install = with_uv if shutil.which("uv") else [sys.executable, "-m", "pip", "install"]
    # The lock is complete, and goes beyond Composer's own pins on purpose.
    return subprocess.call([*install, "--no-deps", "--requirement", str(lock)])


if __name__ == "__main__":
    sys.exit(main())
