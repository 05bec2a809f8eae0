from typing import get_type_hints

import pytest

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline
from vlm_pipeline.options.batch import CaptionOptions
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.options.keywords import AskKeywords, CaptionKeywords, LoadKeywords
from vlm_pipeline.options.model import ModelOptions

GROUPS = {
    LoadKeywords: [ModelOptions],
    AskKeywords: [AttachmentOptions, ImageOptions, GenerationOptions],
    CaptionKeywords: [CaptionOptions, ImageOptions, GenerationOptions],
}


@pytest.mark.parametrize("keywords", GROUPS)
def test_the_typed_keywords_are_the_options_and_the_manual_lists_them(keywords, request):
    options = {name: each for group in GROUPS[keywords] for name, each in declared(group).items() if name != "model"}
    typed, manual = get_type_hints(keywords), (request.config.rootpath / "docs" / "python.md").read_text("utf-8")
    assert typed.keys() == options.keys()
    assert [name for name in typed if f"`{name}`" not in manual] == []
    for name, option in options.items():
        if option.type in (bool, int, float) or "Literal" in str(option.type):
            assert typed[name] == (option.type | None if option.default is None else option.type), name


@pytest.mark.parametrize("given", [{"enable_thinking": "no"}, {"skip_special_token": 2}, {"video": 3}, {"pages": [1]}])
def test_a_value_of_the_wrong_type_is_refused(given):
    with pytest.raises(vp.InputError, match="cannot be") as refused:
        vp.Model(scripted_pipeline()).ask("hi", **given)
    assert refused.value.options == tuple(given)


@pytest.mark.full
def test_a_type_checker_catches_a_misspelt_keyword(tmp_path, request, monkeypatch):
    from mypy import api

    monkeypatch.chdir(request.config.rootpath)
    program = "import vlm_pipeline as vp\nvp.load(threads=2).ask('hi', detail='low')\nvp.load().ask('', detial='low')"
    report, _, status = api.run(["--config-file=", "--follow-imports=silent", "-c", program])
    assert status == 1 and report.count("error:") == 1 and 'Unexpected keyword argument "detial"' in report
