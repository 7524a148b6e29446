"""The options match the library's methods, settings and formats."""

import re

import click
import pytest

from featurestream.cli import featurestream
from featurestream.cli.options import FORMAT_NAMES
from featurestream.cli.selection import select
from featurestream.readers import FORMATS
from featurestream.settings import DEFAULT_METHOD, METHODS

HELP = {parameter.name: getattr(parameter, "help", None) for parameter in select.params}


def test_help_lists_every_method_and_format():
    assert ", ".join(METHODS) in HELP["method"]
    assert HELP["method"].endswith(f"[default: {DEFAULT_METHOD}]")
    assert tuple(FORMATS) == FORMAT_NAMES


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_has_option_with_its_default_and_methods(method):
    for name, default in METHODS[method].settings_type().to_dict().items():
        flag_defaults = {"True": [name.replace("_", "-")], "False": []}
        expected = flag_defaults.get(str(default), [str(default)])
        assert re.findall(r"\[default: (.*)\]", HELP[name]) == expected
        assert method in re.search(r"For (.*?)\.", HELP[name])[1].split(", ")


@pytest.mark.parametrize("command", featurestream.commands)
def test_every_option_has_help(command):
    parameters = featurestream.commands[command].params
    options = [parameter for parameter in parameters if isinstance(parameter, click.Option)]
    assert [option.name for option in options if not option.help] == []


def test_method_name_is_case_insensitive(cli):
    assert cli("select", "sample:wdbc", "--method", "ConInd", "--json")["method"] == "conind"
