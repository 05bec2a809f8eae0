import numpy as np
import pytest
from PIL import Image

from tests.images.pictures import PICTURE
from vlm_pipeline.encoders.geometry import fit, letterbox, resize
from vlm_pipeline.errors import InputError
from vlm_pipeline.options.image import ImageOptions


@pytest.mark.parametrize("seed", range(40))
def test_letterbox_is_centred_and_keeps_the_aspect_ratio(seed):
    rows, columns, height, width = (int(side) for side in 2 ** np.random.default_rng(seed).uniform(0, 9, 4))
    boxed = letterbox(np.full((rows, columns, 3), 200, np.uint8), width, height, (1, 2, 3))
    inside = (boxed == 200).all(axis=2)
    ys, xs = np.flatnonzero(inside.any(axis=1)), np.flatnonzero(inside.any(axis=0))
    scale = min(height / rows, width / columns)
    assert boxed.shape == (height, width, 3)
    assert (boxed[~inside] == (1, 2, 3)).all()
    assert len(ys) == height or len(xs) == width
    assert abs(len(ys) - rows * scale) < 1 and abs(len(xs) - columns * scale) < 1
    assert abs(ys[0] + ys[-1] + 1 - height) <= 1 and abs(xs[0] + xs[-1] + 1 - width) <= 1


def test_a_sliver_is_kept_without_padding_it_to_a_square():
    boxed = letterbox(np.zeros((1, 500_000, 3), np.uint8), 8, 8, (9, 9, 9))
    assert boxed[:, 0, 0].tolist() == [9, 9, 9, 0, 9, 9, 9, 9]


@pytest.mark.parametrize("filter", [Image.Resampling.LANCZOS, Image.Resampling.BICUBIC])
def test_resize_gives_pillows_pixels(filter):
    assert np.array_equal(resize(PICTURE, 21, 50, filter), Image.fromarray(PICTURE).resize((21, 50), filter))


@pytest.mark.parametrize(
    ("options", "trained", "corner"),
    [
        ({}, "stretch", [200, 40, 40]),
        ({}, "letterbox", [128, 128, 128]),
        ({"fit": "stretch"}, "letterbox", [200, 40, 40]),
        ({"fit": "letterbox", "image_background": (0, 0, 0)}, "stretch", [0, 0, 0]),
    ],
)
def test_options_override_the_trained_fit(options, trained, corner):
    assert fit(PICTURE, 32, 32, ImageOptions(**options), trained)[0, 0].tolist() == corner


def test_a_background_is_never_ignored():
    with pytest.raises(InputError, match='`fit="letterbox"`'):
        fit(PICTURE, 32, 32, ImageOptions(image_background=(0, 0, 0)), "stretch")
