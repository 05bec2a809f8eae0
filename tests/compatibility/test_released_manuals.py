"""A program that follows the manual of a release keeps working."""

import re
from pathlib import Path

import pytest
import typer

from tests.examples import EXAMPLE, PAGES, SERVER, read, run_examples
from vlm_pipeline.ui.cli.app import build_app

MANUALS = sorted((Path(__file__).parent / "released").glob("manual-*.txt"))


def examples_by_page():
    """Each page's examples, less those that today's manual still has, since tests/test_docs.py runs those."""
    current = {example for page in PAGES for example in EXAMPLE.findall(read(page))}
    released = {}
    for manual in MANUALS:
        for section in read(manual).split("\n=== ")[1:]:
            released.setdefault(section.split()[0], {}).update(dict.fromkeys(EXAMPLE.findall(section)))
    return {
        page: without_repeats(example for example in examples if example not in current or prepares_others(example[1]))
        for page, examples in released.items()
        if not current.issuperset(examples)
    }


def without_repeats(examples):
    """Both releases show many of the same commands, and each needs to run only once."""
    seen, kept = set(), []
    for language, text in examples:
        if language == "sh" and not SERVER.match(text):
            lines = [line for line in text.splitlines(keepends=True) if line not in seen]
            seen.update(lines)
            text = "".join(lines)
        kept.append((language, text))
    return kept


def prepares_others(text):
    return bool(SERVER.match(text)) or ".save(" in text


@pytest.mark.full
@pytest.mark.parametrize("page", examples_by_page())
def test_the_examples_still_run(page, tmp_path, samples, vlm_home):
    run_examples(examples_by_page()[page], tmp_path, samples)


@pytest.mark.parametrize("manual", MANUALS, ids=lambda path: path.stem)
def test_every_flag_that_it_names_remains(manual):
    named = set(re.findall(r"--[\w-]+", read(manual).split("\n=== ")[0]))
    root = typer.main.get_command(build_app())
    parameters = [each for command in (root, *root.commands.values()) for each in command.params]
    assert len(named) > 80
    assert named <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
