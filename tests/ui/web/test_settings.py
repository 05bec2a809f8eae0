import pytest

from vlm_pipeline.errors import ContextOverflowError, InputError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.web.rendering import for_page
from vlm_pipeline.ui.web.settings import LABELS, PageSettings, SettingsForm


def read(initial=None, typed=None):
    form = SettingsForm(initial or PageSettings(model="m"), ["m"])
    return form.read({name: (typed or {}).get(LABELS[name], text) for name, text in form.initial.items()})


@pytest.mark.parametrize(
    ("image_options", "generation"),
    [
        ({}, {}),
        (
            {"detail": "high", "fit": "letterbox", "image_background": "1,2,3", "norm": "clip", "max_image_tokens": 99},
            {"schema": "naïve, total float", "seed": 2**60 + 1, "temperature": 3.21, "stop": ["\n", " a,b"]},
        ),
        (
            {"norm_mean": "0.1,0.2,0.3", "norm_std": "1,1,0.5"},
            {"choices": ["yes, sir", "no"], "seed": 0, "mirostat": 2, "skip_special_token": False},
        ),
    ],
)
def test_flags_come_back_from_the_controls_unchanged(image_options, generation):
    initial = PageSettings(
        model="m", image_options=ImageOptions(**image_options), generation=GenerationOptions(**generation), system="Hi."
    )
    assert read(initial) == initial


def test_the_schema_box_is_never_a_file(tmp_path, monkeypatch):
    (tmp_path / "schema.json").write_text('{"type": "string"}')
    monkeypatch.chdir(tmp_path)
    for text in ("schema.json", f" {tmp_path}/schema.json\n", "./missing"):
        with pytest.raises(InputError, match="Paste the schema itself"):
            read(typed={"JSON schema": text})
    assert read(typed={"JSON schema": '{"const": "a/b.json"}'}).generation.schema == {"const": "a/b.json"}


@pytest.mark.parametrize(("label", "value"), [("Seed", "soon"), ("Top p", 7), ("Max new tokens", 1.5)])
def test_a_bad_value_is_refused_by_its_label(label, value):
    with pytest.raises(InputError) as refused:
        read(typed={label: str(value)})
    assert for_page(refused.value).startswith(f"“{label}” cannot be {value!r}.")


def test_lists_are_typed_with_commas_or_on_lines():
    assert read(typed={"Choices": "train, dog"}).generation.choices == ("train", "dog")
    assert read(typed={"Choices": "yes, sir\nno"}).generation.choices == ("yes, sir", "no")
    assert read(typed={"Stop": "a,b\n\\n\\n"}).generation.stop == ("a,b", "\n\n")


def test_messages_name_controls_and_no_flags_or_classes():
    assert for_page(ContextOverflowError(9, 8)).endswith("use “Detail” low.")
    with pytest.raises(InputError) as refused:
        read(typed={"JSON schema": "[1]"})
    assert "pydantic" not in for_page(refused.value)
