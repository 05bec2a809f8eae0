import pickle
import re

import pytest
import typer

from tests.scripted import scripted_pipeline
from tests.ui.server.serving import error_of, running
from vlm_pipeline.errors import ContextOverflowError, InputError, Notice, VlmError, as_flag, spell
from vlm_pipeline.ui.cli.app import build_app


def test_each_front_end_spells_an_option_in_its_own_way():
    error = pickle.loads(pickle.dumps(ContextOverflowError(9, 8)))
    assert error.options == ("detail", "max_context_len")
    assert str(error).endswith('use `detail="low"` or raise `max_context_len`.')
    assert spell(error, as_flag).endswith("use --detail low or raise --max-context-len.")
    notice = pickle.loads(pickle.dumps(Notice("Because of [[keep_history=False]].")))
    assert (notice, spell(notice, as_flag)) == ("Because of `keep_history=False`.", "Because of --no-keep-history.")


@pytest.mark.parametrize("name", ["--pages", "a/[[pages]]", "my [[pages]].png", "'[[pages]]'"])
def test_a_users_own_text_is_left_alone(name):
    assert str(InputError(f"Cannot read {name}: no.")) == f"Cannot read {name}: no."


def test_every_option_that_a_message_names_exists(request):
    commands = typer.main.get_command(build_app()).commands.values()
    flags = {flag for command in commands for each in command.params for flag in each.opts}
    sources = [path for top in ("vlm_pipeline", "encoders") for path in (request.config.rootpath / top).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r'[ "(]\[\[([a-z_]+)[]=]', path.read_text("utf-8"))}
    assert len(named) > 40 and {as_flag(name) for name in named} - flags == set()


def test_the_server_names_request_fields_and_blames_only_the_schema_on_the_request():
    def script(prompt, options):
        if options.max_new_tokens > 1:
            raise VlmError("The runtime failed.")
        yield from "{}"

    with running(scripted_pipeline(script)) as server:
        as_json = {"response_format": {"type": "json_object"}}
        assert "Raise `max_tokens`" in error_of(server.chat("hi", max_tokens=1, **as_json), 422)
        assert error_of(server.chat("hi", **as_json), 500) == "The runtime failed."
