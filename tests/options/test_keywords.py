import pytest

import vlm_pipeline as vp
from tests.options import generate_keywords
from tests.scripted import scripted_pipeline


def test_the_typed_keywords_are_up_to_date():
    written = generate_keywords.TARGET.read_text(encoding="utf-8")
    assert written == generate_keywords.source(), "Run: python -m tests.options.generate_keywords"


def test_a_mistaken_keyword_suggests_the_calls_own_argument():
    with pytest.raises(vp.InputError, match="Did you mean images"):
        vp.Model(scripted_pipeline()).ask("hi", image="cat.png")


@pytest.mark.parametrize("given", [{"enable_thinking": "no"}, {"skip_special_token": 0}, {"video": 3}, {"pages": [1]}])
def test_a_value_of_the_wrong_type_is_refused(given):
    with pytest.raises(vp.InputError, match="cannot be") as refused:
        vp.Model(scripted_pipeline()).ask("hi", **given)
    assert refused.value.options == tuple(given)


@pytest.mark.full
def test_a_type_checker_catches_a_misspelt_keyword(tmp_path, request, monkeypatch):
    from mypy import api

    monkeypatch.chdir(request.config.rootpath)
    program = "import vlm_pipeline as vp\nvp.load(threads=2).ask('hi', detail='low')\nvp.load().ask('', detial='low')"
    # Only vlm's own types matter here. Following imports into torch and Gradio takes over a minute.
    settings = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", f"--cache-dir={tmp_path}"]
    report, _, status = api.run([*settings, "--follow-imports=silent", "-c", program])
    assert status == 1 and report.count("error:") == 1 and 'Unexpected keyword argument "detial"' in report
