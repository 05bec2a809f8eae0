import gradio as gr
import pytest

from vlm_pipeline.errors import InputError, spell
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.web.settings import PageSettings, SettingsPanel, as_control


def read(initial=None, typed=None):
    with gr.Blocks(analytics_enabled=False):
        panel = SettingsPanel(initial or PageSettings(model="m"), ["m"])
    return panel.read({control: (typed or {}).get(control.label, control.value) for control in panel.controls})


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
        read(typed={label: value})
    assert spell(refused.value, as_control).startswith(f"“{label}” cannot be {value!r}.")
