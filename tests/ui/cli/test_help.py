"""Every command's help is short, and begins with two examples that parse."""

import re
import shlex

import pytest
import typer

from vlm_pipeline.ui.cli.app import build_app
from vlm_pipeline.ui.cli.command_table import COMMANDS

ROOT = typer.main.get_command(build_app())


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def help_of(*arguments):
        assert build_app(arguments[0])(list(arguments), prog_name="vlm", standalone_mode=False) == 0
        return capsys.readouterr().out

    return help_of


def test_each_command_is_listed_in_its_section(help_of):
    text = help_of("--help")
    assert re.findall(r"^(\w+):$", text, re.MULTILINE) == ["Examples", "Everyday", "Serving", "Models", "Advanced"]
    assert all(f"\n  {name} " in text for name in COMMANDS)
    assert "--version" in help_of("--help-all")


@pytest.mark.parametrize("command", ["", *ROOT.commands])
def test_help_fits_a_screen_and_begins_with_two_examples(help_of, command):
    lines = help_of(*command.split(), "--help").splitlines()
    assert help_of(*command.split(), "-h").splitlines() == lines
    assert len(lines) <= 50 and max(map(len, lines)) <= 80
    assert lines[0] == "Examples:"
    for example in lines[1:3]:
        program, name, *arguments = shlex.split(example)
        assert (program, name) == ("vlm", command or name)
        ROOT.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("command", ROOT.commands)
def test_help_shows_the_everyday_flags_and_help_all_every_one(help_of, command):
    def shown(flag):
        return set(re.findall(r"(?:^  |, | / )(-[\w-]+)", help_of(command, flag), re.MULTILINE))

    flags = {name for each in ROOT.commands[command].params for name in each.opts if name.startswith("-")}
    assert set(COMMANDS[command].everyday_flags.split()) <= shown("--help") & flags
    assert flags <= shown("--help-all")
