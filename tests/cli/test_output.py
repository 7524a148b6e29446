import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from featurestream.cli import featurestream

NAME_WITH_CONTROLS = "é\x9b31m\x7f\u202eflow"


@pytest.mark.parametrize(
    "command", [["select"], ["evaluate", "--folds", "2"]], ids=lambda command: command[0]
)
def test_json_preserves_name_and_escapes_control_characters(tmp_path, command):
    cause, noise = np.random.default_rng(0).normal(size=(2, 60))
    path = tmp_path / "table.parquet"
    columns = {NAME_WITH_CONTROLS: cause, "noise": noise, "y": cause + noise / 9 > 0}
    pd.DataFrame(columns).to_parquet(path)
    options = [str(path), "--target", "y", "--method", "conind", "--json"]
    output = CliRunner().invoke(featurestream, command + options, catch_exceptions=False).stdout
    assert output.rstrip("\n").isprintable()
    assert json.dumps(NAME_WITH_CONTROLS) in json.dumps(json.loads(output))


def test_summary_prints_markup_in_name_literally(cli, tmp_path):
    name = "[red]flow[/b] :smile:"
    cause = np.random.default_rng(0).normal(size=60)
    pd.DataFrame({name: cause, "y": cause > 0}).to_parquet(tmp_path / "table.parquet")
    output = cli("select", tmp_path / "table.parquet", "--target", "y", "--method", "conind")
    assert all(word in output for word in name.split())


@pytest.mark.parametrize("method", ["sieve", "conind"])
@pytest.mark.parametrize("keep", [[], ["--keep", "mean texture"]], ids=["default", "kept"])
def test_selected_and_discarded_counts_sum_to_column_count(cli, method, keep):
    output = cli("select", "sample:wdbc", "--method", method, *keep)
    selection_table, discard_table = output.split("discard reason")
    selected_count = len(re.findall(r"(?m)^ +\d+ ", selection_table))
    assert selected_count + sum(map(int, re.findall(r"(?m)^ +(\d+) ", discard_table))) == 30
