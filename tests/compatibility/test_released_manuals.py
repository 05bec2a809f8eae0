"""A program that follows the manual of a release keeps working."""

import re
from pathlib import Path

import pytest
import typer

from tests.examples import EXAMPLE, PAGES, SERVER, read, run_examples
from vlm_pipeline.ui.cli.app import build_app

MANUALS = sorted((Path(__file__).parent / "released").glob("manual-*.txt"))
WRITTEN_FILE = re.compile(r"[\w-]+\.(?:jsonl|npy|onnx|sqlite)\b")


def examples_by_page():
    """Each page's examples, less those that today's manual still has, since tests/test_docs.py runs those."""
    current = {example for page in PAGES for example in EXAMPLE.findall(read(page))}
    seen = {command_of(line) for language, text in current if language == "sh" for line in text.splitlines()}
    released = {}
    for manual in MANUALS:
        for section in read(manual).split("\n=== ")[1:]:
            released.setdefault(section.split()[0], {}).update(dict.fromkeys(EXAMPLE.findall(section)))
    pages = {
        page: without_repeats([each for each in examples if each not in current or prepares_others(each[1])], seen)
        for page, examples in released.items()
    }
    return {
        page: examples for page, examples in pages.items() if not all(prepares_others(text) for _, text in examples)
    }


def without_repeats(examples, seen):
    """The manuals share many commands. Each runs once, and again only if a later example uses a file that it names."""
    kept, later = [], ""
    for language, text in reversed(examples):
        is_script = language == "sh" and not SERVER.match(text)
        for part in reversed(text.splitlines() if is_script else [text]):
            is_needed = any(name in later for name in WRITTEN_FILE.findall(part))
            if not is_script or is_needed or command_of(part) not in seen:
                kept.insert(0, (language, part))
                seen.add(command_of(part))
                later += part
    return kept


def command_of(line):
    return line.partition("  #")[0].strip()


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
