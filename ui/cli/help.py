"""Lays out help: examples first, then the everyday flags, or every flag with `--help-all`.

Contexts and formatters are typed as `Any`, because typer's releases differ in whose classes they are.
"""

import re
from collections.abc import Iterable
from typing import Any, get_args

from typer.core import TyperCommand, TyperGroup

from vlm_pipeline.ui.cli.command_table import COMMANDS, ROOT_EXAMPLES, Section

HELP_FLAGS = ["--help", "-h"]
HELP_ALL = "--help-all"
_FLAG_COLUMNS = 26


class HelpfulCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _accept_help_all(ctx, args)
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        row = COMMANDS[str(self.name)]
        _write_examples(formatter, row.examples)
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        flags = [each for each in self.params if each.param_type_name == "option"]
        _write_parameters(ctx, formatter, "Arguments", [each for each in self.params if each not in flags])
        if HELP_ALL in ctx.help_option_names:
            panels: dict[str, list[Any]] = {}
            for flag in flags:
                panels.setdefault(getattr(flag, "rich_help_panel", None) or "Flags", []).append(flag)
            for title, members in panels.items():
                _write_parameters(ctx, formatter, title, members)
            return
        everyday = [flag for name in row.everyday_flags.split() for flag in flags if name in flag.opts]
        _write_parameters(ctx, formatter, "Flags", everyday)
        if len(everyday) < len(flags):
            formatter.write(f"\n`{ctx.command_path} {HELP_ALL}` shows all {len(flags)} flags.\n")


class HelpfulGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _accept_help_all(ctx, args[:1])
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, ROOT_EXAMPLES)
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        width = max(map(len, COMMANDS))
        for section in get_args(Section):
            names = [name for name, row in COMMANDS.items() if row.section == section]
            with formatter.section(section):
                formatter.write_dl([(name.ljust(width), _first_sentence(self.commands[name].help)) for name in names])
        if HELP_ALL in ctx.help_option_names:
            _write_parameters(ctx, formatter, "Flags", self.params)
        formatter.write("\n`vlm COMMAND --help` shows a command's examples and everyday flags.\n")


def _accept_help_all(ctx: Any, args: list[str]) -> None:
    """Make it a help flag only when it is given, or usage errors would point to it and not to `--help`."""
    ctx.help_option_names = [*HELP_FLAGS, HELP_ALL] if HELP_ALL in args else HELP_FLAGS


def _first_sentence(text: str | None) -> str:
    return (text or "").partition(".")[0]


def _write_examples(formatter: Any, examples: Iterable[str]) -> None:
    formatter.write("Examples:\n" + "".join(f"  {example}\n" for example in examples) + "\n")


def _tidy(name: str, text: str) -> tuple[str, str]:
    """Move a long list of choices into the description, where it can be wrapped."""
    text = re.sub(r" +\[", " [", text)
    flag, _, choices = name.rpartition(" ")
    if len(name) > _FLAG_COLUMNS and "|" in choices:
        return f"{flag} NAME", f"{choices[1:-1].replace('|', ', ')}. {text}"
    return name, text


def _write_parameters(ctx: Any, formatter: Any, title: str, parameters: Iterable[Any]) -> None:
    records = filter(None, (each.get_help_record(ctx) for each in parameters))
    rows = [_tidy(name, text) for name, text in records]
    if rows:
        with formatter.section(title):
            formatter.write_dl(rows, col_max=_FLAG_COLUMNS)
