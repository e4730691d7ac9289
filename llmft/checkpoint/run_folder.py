"""A run's folder: what is written to it, and what in it must not be overwritten."""

import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from llmft.config import Config
from llmft.config.dump import dump_config
from llmft.errors import ConfigError, listed

FORMAT_VERSION = 1
# These change the speed or a name, and never the result.
_NEUTRAL_KEYS = {
    "compile",
    "device_train_microbatch_size",
    "device_train_microbatch_tokens",
    "dist_timeout",
    "fsdp_config",
    "fused_loss",
    "packing",
    "run_name",
    "save_folder",
    "variables",
}

Identity = dict[str, Any]


def run_identity(config: Config, data_fingerprints: list[str]) -> Identity:
    """What decides a run's result, as JSON values."""
    settings = {key: value for key, value in dump_config(config).items() if key not in _NEUTRAL_KEYS}
    return json.loads(json.dumps(settings | {"data": data_fingerprints}, default=str))


class RunFolder:
    def __init__(self, path: str):
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.export_folder = self.path / "hf"
        self._status_file = self.path / "run.json"

    def is_finished(self, identity: Identity) -> bool:
        """Whether this run's result is here already. Anything else that training would overwrite is an error."""
        if not self._status_file.exists():
            if foreign := [path for path in (self.config_file, self.metrics_file, self.export_folder) if path.exists()]:
                raise ConfigError(
                    f"save_folder: {foreign[0]} is not from a run and would be lost; name another folder."
                )
            return False
        status = self._read_status()
        has_model = self.export_folder.exists()
        changed = [key for key, value in identity.items() if status["identity"].get(key) != value]
        if changed and (status["finished"] or has_model):
            raise ConfigError(
                f"save_folder: {self.path} holds the result of a run that differs in {listed(changed, 'and', 4)}; "
                "name another folder, or delete this one."
            )
        return status["finished"] and (has_model or identity["export"] is None)

    def start(self, config: Config, identity: Identity) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._write_status(identity, finished=False)
            self.metrics_file.write_text("")
            self.config_file.write_text(OmegaConf.to_yaml(dump_config(config)), encoding="utf-8")
        except OSError as error:
            raise ConfigError(
                f"save_folder: cannot write to {self.path} ({error.strerror}); name another folder."
            ) from None

    def add_record(self, record: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def finish(self, identity: Identity) -> None:
        self._write_status(identity, finished=True)

    def _read_status(self) -> dict[str, Any]:
        try:
            status = json.loads(self._status_file.read_text())
        except (OSError, ValueError):
            status = None
        if not isinstance(status, dict) or status.get("llmft_format") != FORMAT_VERSION:
            raise ConfigError(f"save_folder: this llmft cannot read {self._status_file}; name another folder.")
        return status

    def _write_status(self, identity: Identity, finished: bool) -> None:
        partial = self._status_file.with_suffix(".partial")
        partial.write_text(json.dumps({"llmft_format": FORMAT_VERSION, "finished": finished, "identity": identity}))
        partial.replace(self._status_file)
