"""Writes a run file for the MosaicML platform, with the config as its parameters."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from llmft.config import Config
from llmft.launch.job_files import MARK, job_name
from llmft.runtime import ConfigError

# Where the platform puts a run's parameters. It sets the variables that Composer's launcher reads, too.
PARAMETERS = "/mnt/config/parameters.yaml"
IMAGE = "mosaicml/pytorch:latest"


@dataclass(frozen=True)
class Platform:
    gpus: int
    cluster: str | None
    image: str | None
    repo: str | None
    max_retries: int


def run_file(config: Config, parameters: Any, overrides: Sequence[str], platform: Platform) -> str:
    if not config.save_folder.startswith("s3://"):
        raise ConfigError("save_folder: a run's disks are deleted when it ends; with --mcli, name s3://BUCKET/PATH.")
    if not platform.repo and not platform.image:
        raise ConfigError("--mcli: say where the run finds llmft; give --repo OWNER/NAME, or an --image that has it.")
    run: dict[str, Any] = {
        "name": job_name(config),
        "image": platform.image or IMAGE,
        "compute": {"gpus": platform.gpus} | ({"cluster": platform.cluster} if platform.cluster else {}),
        "scheduling": {"max_retries": platform.max_retries, "retry_on_system_failure": platform.max_retries > 0},
    }
    commands = [shlex.join(["exec", "llmft", "train", PARAMETERS, *overrides])]
    if platform.repo:
        if not (repo := re.fullmatch(r"([\w.-]+/(\w[\w.-]*))(?:@([\w./-]+))?", platform.repo)):
            raise ConfigError("--repo: write a GitHub repository as OWNER/NAME or OWNER/NAME@BRANCH.")
        branch = {"git_branch": repo[3]} if repo[3] else {}
        run["integrations"] = [{"integration_type": "git_repo", "git_repo": repo[1], **branch}]
        commands[:0] = [f"cd {repo[2]}", "pip install ."]
    run |= {"command": " && ".join(commands), "parameters": parameters}
    return f"{MARK}\n{yaml.safe_dump(run, sort_keys=False, allow_unicode=True, width=10**6)}"
