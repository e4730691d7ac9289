"""Which keys of a dataset's section go together."""

from llmft.config.schema import DatasetConfig, SourceConfig
from llmft.runtime import ConfigError, listed

_KINDS = {"path": ["path"], "hf_name": ["hf_name"], "shards": ["local", "remote"]}
_ONLY_FOR = {
    "hf_kwargs": ["hf_name"],
    "split": ["hf_name", "shards"],
    "cache_limit": ["shards"],
    "encoding": ["path", "hf_name"],
}
_WEIGHTS = ("proportion", "repeat", "choose")


def check_sources(config: DatasetConfig, key: str) -> None:
    if config.streams is None:
        kinds = {_kind(config, key)}
    else:
        if own := [name for names in _KINDS.values() for name in names if getattr(config, name)]:
            raise ConfigError(
                f"{key}.{own[0]}: streams names the data already; move it into a stream, or set it to null."
            )
        if not config.streams:
            raise ConfigError(
                f"{key}.streams: it is empty; add one, such as {{a: {{path: a.jsonl, proportion: 0.5}}}}."
            )
        kinds = set()
        for name, stream in config.streams.items():
            kinds.add(kind := _kind(stream, f"{key}.streams.{name}"))
            _refuse_unused(stream, {kind}, f"{key}.streams.{name}")
        _check_weights(config, key)
    _refuse_unused(config, kinds, key)
    if config.holdout and (config.streams or "shards" in kinds):
        raise ConfigError(f"{key}.holdout: it works on one path or hf_name, not on shards or streams; use eval_loader.")


def _kind(config: object, key: str) -> str:
    given = {kind: name for kind, names in _KINDS.items() for name in names if getattr(config, name)}
    if not given:
        raise ConfigError(
            f"{key}.path: missing; name a data file, a folder of them or a glob, or set hf_name, local or remote."
        )
    if len(given) > 1:
        raise ConfigError(f"{key}: {listed(given.values(), 'and')} each name the data; set all but one to null.")
    if "://" in (getattr(config, "local") or ""):  # noqa: B009
        raise ConfigError(f"{key}.local: it is a folder on this host; name a URL in remote.")
    return next(iter(given))


def _refuse_unused(config: SourceConfig, kinds: set[str], key: str) -> None:
    for name, users in _ONLY_FOR.items():
        if getattr(config, name) and kinds.isdisjoint(users):
            keys = listed(source for kind in users for source in _KINDS[kind])
            raise ConfigError(f"{key}.{name}: it has an effect only with {keys}; remove it.")
    try:
        "".encode(encoding := config.encoding or "utf-8")
    except LookupError:
        raise ConfigError(
            f"{key}.encoding: {encoding} is unknown; use a Python codec's name, such as cp1252."
        ) from None


def _check_weights(config: DatasetConfig, key: str) -> None:
    assert config.streams is not None
    by_proportion = any(stream.proportion for stream in config.streams.values())
    for name, stream in config.streams.items():
        given, place = [weight for weight in _WEIGHTS if getattr(stream, weight)], f"{key}.streams.{name}"
        if given and key.startswith("eval_loader"):
            raise ConfigError(f"{place}.{given[0]}: evaluation counts each example once; remove it.")
        if len(given) > 1:
            raise ConfigError(f"{place}: {listed(given, 'and')} each set its weight; keep one.")
        if by_proportion and not stream.proportion:
            raise ConfigError(f"{place}.proportion: another stream has one, so all need one; add it.")
