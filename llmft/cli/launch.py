"""Train on several nodes: over ssh, through Slurm, or on the MosaicML platform."""

import argparse
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from llmft.cli.train import add_config_arguments
from llmft.config import Config, load_config
from llmft.config.load import read_yaml
from llmft.launch import hosts, mcli, slurm
from llmft.launch.connection import ssh_command
from llmft.launch.job_files import job_name, refuse_secrets, write_job_file
from llmft.runtime import ConfigError, explained, listed

_RESTARTS, _USUAL_GPUS_A_NODE = 2, 8
# Option: the ways of launching that use it.
_USERS = {
    "nproc": ("hosts", "slurm"),
    "max_restarts": ("hosts", "mcli"),
    "ssh": ("hosts",),
    "env": ("hosts",),
    "nodes": ("slurm", "mcli"),
    "gpus_per_node": ("slurm", "mcli"),
    "sbatch": ("slurm",),
    "save_seconds": ("slurm",),
    "cluster": ("mcli",),
    "image": ("mcli",),
    "repo": ("mcli",),
}
_LOWEST = {"nproc": 1, "max_restarts": 0, "nodes": 1, "gpus_per_node": 1, "save_seconds": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    way = parser.add_mutually_exclusive_group(required=True)
    way.add_argument("--hosts", metavar="A,B", help="train on these hosts, over ssh")
    way.add_argument("--slurm", action="store_true", help="write an sbatch script and submit it")
    way.add_argument("--mcli", action="store_true", help="write a run file for `mcli run -f`")
    parser.add_argument("--dry-run", action="store_true", help="print the commands or the file, and do nothing")

    def add(name: str, metavar: str, help: str, *short: str, **more: Any) -> None:
        ways = listed(f"--{way}" for way in _USERS[name])
        kind = int if name in _LOWEST else str
        parser.add_argument(*short, _flag(name), metavar=metavar, type=kind, help=f"with {ways}: {help}", **more)

    add("nproc", "N", "ranks on each node (default: one a GPU, or one)", "-n")
    add("max_restarts", "N", f"after failures (default: {_RESTARTS})")
    add("ssh", "COMMAND", "such as 'ssh -p 2222' (default: ssh)")
    add("env", "NAME", "pass this variable on too; may be repeated", action="append")
    add("nodes", "N", "how many (default: 1)")
    add("gpus_per_node", "N", f"to ask for (default: none of Slurm, {_USUAL_GPUS_A_NODE} of the platform)")
    add("sbatch", "KEY=VALUE", "an option of sbatch, such as time=4:00:00; may be repeated", action="append")
    add("save_seconds", "N", f"stop and save this long before the time limit (default: {slurm.SECONDS_TO_SAVE})")
    add("cluster", "NAME", "where to run")
    add("image", "IMAGE", f"to run in (default: {mcli.IMAGE})")
    add("repo", "OWNER/NAME[@BRANCH]", "a GitHub repository that installs llmft, and is the working directory")


def run(arguments: argparse.Namespace) -> int:
    way = "slurm" if arguments.slurm else "mcli" if arguments.mcli else "hosts"
    for name, users in _USERS.items():
        if (value := getattr(arguments, name)) is None:
            continue
        if way not in users:
            raise ConfigError(f"{_flag(name)}: it has an effect only with --{' or --'.join(users)}; remove it.")
        if name in _LOWEST and value < _LOWEST[name]:
            raise ConfigError(f"{_flag(name)} {value}: use {_LOWEST[name]} or more.")
    config = load_config(arguments.config, arguments.overrides)
    return {"hosts": _on_hosts, "slurm": _on_slurm, "mcli": _on_mcli}[way](arguments, config)


def _on_hosts(arguments: argparse.Namespace, config: Config) -> int:
    names = [name.strip() for name in arguments.hosts.split(",")]
    if not all(re.fullmatch(r"([\w.-]+@)?[\w:][\w.:%-]*", name) for name in names):
        raise ConfigError("--hosts: write names as ssh takes them, with commas between, such as a,b or me@10.0.0.2.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"--hosts: {repeated[0]} stands twice; name each host once, and give its ranks with -n.")
    with explained("--ssh: cannot be read", "write a command, such as 'ssh -p 2222'"):
        ssh = shlex.split(arguments.ssh or "ssh")
    # The config must read the same values on the hosts as here.
    read = re.findall(r"oc\.env:\W*(\w+)", f"{_as_written(arguments.config)} {arguments.overrides}")
    variables = hosts.variables_to_pass([*read, *(arguments.env or [])])
    if unset := [name for name in arguments.env or [] if name not in variables]:
        raise ConfigError(f"--env {unset[0].partition('=')[0]}: export the variable here, and give only its name.")
    job = hosts.Job(names, ssh, _for_train(arguments), variables, arguments.nproc, _restarts(arguments, config))
    if arguments.dry_run:
        print(*(shlex.join(ssh_command(ssh, name)) for name in names), sep="\n")
        keys = [f"{override.partition('=')[0]}=..." for override in arguments.overrides]
        print(f"Each host then runs: {shlex.join(['llmft', 'train', arguments.config, *keys])}")
        print(f"Variables passed on: {' '.join(sorted(variables)) or 'none'}")
        return 0
    if not ssh or shutil.which(ssh[0]) is None:
        raise ConfigError("--hosts: the ssh program is not on the path; install it, or name another with --ssh.")
    return hosts.Supervisor(job).run()


def _on_slurm(arguments: argparse.Namespace, config: Config) -> int:
    refuse_secrets(_by_key(arguments.overrides), config)
    values = [option.partition("=")[2] for option in arguments.sbatch or []]
    refuse_secrets({"--sbatch": values}, config, "export it in this shell, whose variables the job inherits")
    name, save_seconds = job_name(config), arguments.save_seconds or slurm.SECONDS_TO_SAVE
    options = slurm.sbatch_options(
        name, arguments.nodes or 1, arguments.gpus_per_node, save_seconds, arguments.sbatch or []
    )
    if reason := _cannot_resume(config):
        if arguments.save_seconds is not None:
            raise ConfigError(f"--save-seconds: with {reason} the job cannot go on later; remove one of the two.")
        options["no-requeue"] = None
        del options["signal"]
    if "no-requeue" in options:
        del options["requeue"]
    script = slurm.sbatch_script(options, arguments.nproc, _for_train(arguments))
    if arguments.dry_run:
        print(script, end="")
        return 0
    job = slurm.submit(Path(f"{name}.sbatch"), script)
    log = str(options["output"]).replace("%x", str(options["job-name"])).replace("%j", job)
    print(f"Submitted {name}.sbatch as job {job}. Its log will be {log}")
    return 0


def _on_mcli(arguments: argparse.Namespace, config: Config) -> int:
    parameters = _as_written(arguments.config)
    refuse_secrets(parameters, config)
    refuse_secrets(_by_key(arguments.overrides), config)
    gpus = (arguments.nodes or 1) * (arguments.gpus_per_node or _USUAL_GPUS_A_NODE)
    platform = mcli.Platform(gpus, arguments.cluster, arguments.image, arguments.repo, _restarts(arguments, config))
    text = mcli.run_file(config, parameters, arguments.overrides, platform)
    if arguments.dry_run:
        print(text, end="")
        return 0
    write_job_file(path := Path(f"{job_name(config)}.mcli.yaml"), text)
    print(f"Wrote {path}. To start the run:\n  mcli run -f {path}")
    return 0


def _restarts(arguments: argparse.Namespace, config: Config) -> int:
    reason = _cannot_resume(config)
    if reason and arguments.max_restarts:
        raise ConfigError(f"--max-restarts: with {reason} a restart cannot resume; remove one of the two.")
    return 0 if reason else _RESTARTS if arguments.max_restarts is None else arguments.max_restarts


def _cannot_resume(config: Config) -> str | None:
    return (
        "save_interval=never" if config.save_interval == "never" else None if config.autoresume else "autoresume=false"
    )


def _as_written(path: str) -> Any:
    """With `${...}` left for the nodes to resolve."""
    return OmegaConf.to_container(read_yaml(Path(path)))


def _by_key(overrides: list[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for key, _, text in (override.partition("=") for override in overrides):
        values.setdefault(key, []).append(text)
    return values


def _for_train(arguments: argparse.Namespace) -> list[str]:
    return [arguments.config, *arguments.overrides]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
