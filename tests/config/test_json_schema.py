"""The JSON Schema agrees with the loader on keys, types and choices."""

import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from omegaconf import OmegaConf

from llmft import ConfigError, cli
from llmft.config import Config, load_config
from llmft.config.convert import all_keys, convert
from llmft.config.dump import dump_config
from llmft.config.load import read_yaml
from llmft.config.schema import JSON_SCHEMA
from llmft.config.types import Count, Rule, Text
from scripts.write_schema import json_schema
from tests.support import ROOT

SCHEMA = json_schema()
LEAST = {
    "model": {"pretrained_model_name_or_path": "m"},
    "train_loader": {"dataset": {"path": "rows.jsonl"}},
    "eval_loader": {"dataset": {"path": "rows.jsonl"}},
    "save_folder": "run",
}


@pytest.fixture
def accepts():
    validator = pytest.importorskip("jsonschema").Draft7Validator
    validator.check_schema(SCHEMA)
    return lambda values, schema=SCHEMA: validator(schema).is_valid(values)


def with_value(key, value):
    values = section = json.loads(json.dumps(LEAST))
    *sections, name = key.split(".")
    for section_name in sections:
        section = section.setdefault(section_name, {})
    section[name] = value
    return values


def converts(values):
    try:
        convert(values, Config)
    except ConfigError:
        return False
    return True


def node_of(key):
    node = SCHEMA
    for name in key.split("."):
        node = next(option for option in node.get("anyOf", [node]) if "properties" in option)["properties"][name]
    return node


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("yamls/*.yaml")), ROOT / "llmft/starter/train.yaml"], ids=lambda path: path.stem
)
def test_every_example_is_accepted_as_written_and_with_all_defaults(path, accepts):
    assert accepts(OmegaConf.to_container(read_yaml(path)))
    assert accepts(dump_config(load_config(path)))


def test_the_shipped_schema_is_up_to_date():
    assert json.loads(JSON_SCHEMA.read_text()) == SCHEMA, "run scripts/write_schema.py"


def test_every_key_takes_an_interpolation(accepts):
    assert [key for key in all_keys(Config) if not accepts(with_value(key, "${variables.x}"))] == []
    assert accepts(with_value("fsdp_config.wrap", ["${variables.x}"]))
    assert accepts(with_value("seed", "???"))


@pytest.mark.parametrize("value", [None, True, ["a"]], ids=repr)
def test_every_key_takes_a_kind_of_value_just_where_the_loader_does(value, accepts):
    # The loader refuses these too when blank, but only later, for naming no data.
    needed = {"train_loader", "train_loader.dataset", "eval_loader.dataset"}
    configs = {key: with_value(key, value) for key in all_keys(Config) if key not in needed}

    assert [key for key, values in configs.items() if accepts(values) != converts(values)] == []


@pytest.mark.parametrize(
    ("key", "value", "is_right"),
    [
        ("sead", 1, False),
        ("model.pretrainde", True, False),
        ("eval_loader.dataset.shufle", True, False),
        ("train_loader.dataset.streams", {"a": {"path": "x", "proportion": 1}}, True),
        ("train_loader.dataset.streams", {"a": {"path": "x", "proportoin": 1}}, False),
        ("train_loader.dataset.columns", {"prompt": "question"}, True),
        ("train_loader.dataset.columns", {"promt": "question"}, False),
        ("precision", "bf16", False),
        ("fsdp_config.sharding_strategy", "NO_SHARD", True),
        ("fsdp_config.sharding_strategy", "no_shard", False),
        ("compile", "always", False),
        ("global_train_batch_size", 1.5, False),
        ("global_train_batch_size", "$8", False),
        ("optimizer", {"name": "my.Own", "anything": [1], "lr": None}, True),
        ("optimizer", "adamw", False),
        ("callbacks", {"my.Callback": None}, True),
    ],
)
def test_misspelt_keys_and_wrong_choices_are_rejected(key, value, is_right, accepts):
    values = with_value(key, value)

    assert (accepts(values), converts(values)) == (is_right, is_right)


@dataclass(kw_only=True)
class NewSection:
    prompts: list[Text] | None = None
    count: Count = 3
    share: float = 0.5
    margin: Annotated[float, Rule("a number from 0", lambda number: number >= 0)] = 0
    is_on: bool = False


@dataclass(kw_only=True)
class NewRoot:
    new: NewSection | None = None


def test_a_new_section_needs_no_word_in_the_generator(accepts):
    schema = json_schema(NewRoot)

    assert accepts({"new": {"prompts": ["a"], "count": 2, "share": 1}}, schema)
    assert accepts({"new": {"prompts": None, "margin": 0.01, "is_on": True}}, schema)
    assert accepts({"new": None}, schema)
    assert not accepts({"new": {"margin": "wide"}}, schema)
    assert not accepts({"new": {"prompts": [1]}}, schema)
    assert not accepts({"new": {"cuont": 2}}, schema)


def test_defaults_come_from_the_types_and_meanings_from_the_manual():
    assert node_of("seed")["default"] == Config.seed
    assert node_of("optimizer")["default"]["name"] == "adamw"
    assert "default" not in node_of("save_folder")
    assert "order of examples" in node_of("seed")["description"]
    assert "such as 3ep" in node_of("max_duration")["description"]
    assert "glob" in node_of("eval_loader.dataset.path")["description"]
    assert "](" not in json.dumps(SCHEMA)


def test_init_points_the_config_at_the_schema_that_the_command_prints(tmp_path, capsys):
    for arguments in (["init", str(tmp_path)], ["schema"]):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            cli.main(arguments)
    comment, _, name = (tmp_path / "train.yaml").read_text().splitlines()[0].partition("=")

    assert comment == "# yaml-language-server: $schema"
    assert json.loads((tmp_path / name).read_text()) == json.loads(capsys.readouterr().out) == SCHEMA
    assert load_config(tmp_path / "train.yaml") == load_config(ROOT / "llmft/starter/train.yaml")
