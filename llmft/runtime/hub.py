"""Models and tokenizers on the hub: their commits, and short errors for those that cannot be fetched or read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from llmft.runtime.errors import ConfigError, first_line


def commit_of(name: str, revision: str | None) -> str | None:
    """None for a folder, and for what cannot be fetched, which is for the loading to report."""
    from transformers.utils import cached_file

    for filename in (
        () if Path(name).expanduser().exists() else ("config.json", "tokenizer_config.json", "adapter_config.json")
    ):
        with contextlib.suppress(OSError, ValueError):
            # The cache keeps each commit in a folder of that name, and so knows it offline too.
            return Path(str(cached_file(name, filename, revision=revision))).parent.name
    return None


@contextlib.contextmanager
def loading_errors(key: str, name: str) -> Iterator[None]:
    """Turn a failure to load `name`, the value of the config's `key`, into a `ConfigError`."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    # The hub client, safetensors and pickle share no narrower base class.
    except Exception as error:
        raise ConfigError(f"{key}: {_explanation(key, name, error)}") from error


def _explanation(key: str, name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"{name} brings its own code; read it, then set model.trust_remote_code=true."
    if "://" in name:
        return f"{name} is a URL; name a hub model as owner/name, or copy its files to a local folder and name that."
    if Path(name).exists() or not isinstance(error, OSError):
        return f"cannot load {name}: {first_line(error)}. Check its files and the settings that go to it."
    if "is not a valid git identifier" in str(error):
        return f"{name} has no such commit, branch or tag; mend model.revision, or remove it."
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        return f"the folder {name} does not exist; name a local folder, or a hub model as owner/name."
    return (
        f'"{name}" is not a local folder and cannot be fetched from the Hugging Face hub. Check the name, the network '
        f"and, for a gated model, HF_TOKEN. To use a local folder, run `hf download {name} --local-dir DIR` where "
        f"the hub can be reached, and pass {key}=DIR."
    )
