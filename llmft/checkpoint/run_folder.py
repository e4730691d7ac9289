"""A run's folder: `config.yaml`, `metrics.jsonl` and `hf/`."""

import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from llmft.config import Config
from llmft.config.dump import dump_config
from llmft.errors import ConfigError, listed

# These change the speed and never the result.
_HARDWARE_KEYS = {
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


class RunFolder:
    def __init__(self, path: str):
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.export_folder = self.path / "hf"

    def is_finished(self, config: Config) -> bool:
        """Whether this config's result is here already. Another's is an error, as training would overwrite it."""
        has_config = self.config_file.exists()
        if has_config and not self.metrics_file.exists():
            raise ConfigError(
                f"save_folder: {self.config_file} is not from a run and would be lost; name another folder."
            )
        if not self.export_folder.exists():
            return False
        stored: Any = OmegaConf.to_container(OmegaConf.load(self.config_file)) if has_config else {}
        changed = [
            key for key, value in dump_config(config).items() if key not in _HARDWARE_KEYS and stored.get(key) != value
        ]
        if changed:
            raise ConfigError(
                f"save_folder: {self.path} holds the result of a run that differs in {listed(changed, 'and', 4)}; "
                "name another folder, or delete this one."
            )
        return True

    def start(self, config: Config) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics_file.write_text("")
            self.config_file.write_text(OmegaConf.to_yaml(dump_config(config)), encoding="utf-8")
        except OSError as error:
            raise ConfigError(
                f"save_folder: cannot write to {self.path} ({error.strerror}); name another folder."
            ) from None

    def add_record(self, record: dict[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(record) + "\n")
