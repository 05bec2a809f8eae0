"""Limits that are met before any model is needed."""

import pytest

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.video import read_video
from vlm_pipeline.images.reading import choose_pages
from vlm_pipeline.options.generation import GenerationOptions


@pytest.mark.parametrize(
    ("use", "limit"),
    [
        (lambda count: GenerationOptions(stop=("x",) * count), 256),
        (lambda count: GenerationOptions(stop=("x" * count,)), 1000),
        (lambda count: GenerationOptions(regex="x" * count), 100_000),
        (lambda count: choose_pages(",".join("1" * count), 1, "a.pdf"), 1000),
    ],
)
def test_the_limit_passes_and_one_more_is_refused_by_its_number(use, limit):
    use(limit)
    with pytest.raises(InputError, match=f"{limit:,}"):
        use(limit + 1)


def test_a_video_of_endless_empty_boxes():
    with pytest.raises(InputError, match="500,000 parts"):
        read_video(b"\0\0\0\x08free" * 500_001)
