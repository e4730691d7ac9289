"""Writes MDS shards as other tools do, and runs `llmft prepare` and `llmft inspect`."""

import json

import numpy as np
import yaml

from tests.support import jobs


def write_mds(folder, rows, columns=None, **settings):
    """With a plain `MDSWriter`, in shards of a few rows."""
    from streaming import MDSWriter

    columns = columns or dict.fromkeys(rows[0], "ndarray:int64")
    with MDSWriter(out=str(folder), columns=columns, **{"size_limit": 2000} | settings) as writer:
        for row in rows:
            writer.write(
                {name: np.array(row[name]) if "ndarray" in kind else row[name] for name, kind in columns.items()}
            )
    return str(folder)


def with_data(config, key="train_loader", **dataset):
    return config | {key: {"dataset": dataset}}


def command(name, config, *arguments, **placement):
    """The exit status, the output and the errors."""
    with open(path := f"{config['save_folder']}.yaml", "w") as file:
        yaml.safe_dump(config, file)
    result = jobs.command(name, path, *arguments, **placement)
    return result.returncode, result.stdout, result.stderr


def inspected(config, *overrides, **placement):
    status, output, errors = command("inspect", config, *overrides, "--json", "--limit", 9999, **placement)
    assert status == 0, errors
    return json.loads(output)
