import pytest

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.web.settings import as_typed, explain, keywords_of


@pytest.mark.parametrize(
    "options",
    [
        ImageOptions(detail="low", norm_mean=(0.1, 0.2, 0.3), norm_std=(0.4, 0.5, 0.6), image_background=(1, 2, 3)),
        GenerationOptions(temperature=0.123, seed=2**60 + 1, stop=("\n\n", "a,b"), skip_special_token=False),
        GenerationOptions(choices=("a,b",)),
        GenerationOptions(schema="name, total float"),
    ],
)
def test_flags_pass_through_their_controls_unchanged(options):
    typed = {name: as_typed(name, value) for name, value in options.as_keywords().items()}
    assert type(options).of(keywords_of(typed)) == options


def test_numbers_and_lists_are_read_as_people_type_them():
    typed = {"temperature": "0,5", "top_k": " ", "choices": "yes, no", "prefix": "a photo, ", "pages": ""}
    assert keywords_of(typed) == {"temperature": 0.5, "top_k": 0, "choices": ["yes", "no"], "prefix": "a photo, "}


@pytest.mark.parametrize("typed", [{"schema": "/etc/a"}, {"schema": "a.json"}, {"keywords": "words"}])
def test_a_setting_never_names_a_file_of_the_server(typed):
    with pytest.raises(InputError):
        keywords_of(typed)


def test_an_error_names_the_control():
    with pytest.raises(InputError) as raised:
        GenerationOptions.of(keywords_of({"top_p": "seven"}))
    assert explain(raised.value).startswith("“Top p” cannot be 'seven'.")
