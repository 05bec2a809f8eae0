import numpy as np
import pytest

import vlm_pipeline as vp
from tests.models.families.tiny import tiny_pair
from vlm_pipeline.encoders.vision_tower.merging import merging_feeds


@pytest.mark.parametrize("across", [4, 5])
def test_only_squares_of_one_colour_are_merged(across):
    pixels = np.zeros((3, 2 * across, 2 * across), np.float32)
    pixels[0, 1, 1] = 6  # noise
    pixels[2, 0, 5] = 7  # a speck of ink
    pixels[:, 4:8, :2] = 100  # two flat patches beside two others
    members, places = merging_feeds(pixels, 2, 1.0).values()
    squares = [[corner + step for step in (0, 1, across, across + 1)] for corner in (0, 2 * across + 2)]
    assert members[-2:].tolist() == squares and len(members) == across**2 - 6
    assert all(patch in members[place] for patch, place in enumerate(places))


@pytest.mark.full
def test_a_receipt_is_still_read(vlm_home, samples):
    with vp.load("smolvlm-256m", merge_blank=True) as model:
        family = model.pipeline.vision.processor
        white = family.norm.normalise(np.full((512, 512, 3), 255, np.uint8))
        assert len(family.feeds(white)["members"]) == 256
        assert "26.75" in model.ask("What is the total?", [samples / "receipt.png"]).text


def test_other_families_refuse_it(tmp_path, own_home):
    with pytest.raises(vp.InputError, match="`merge_blank` only applies to SmolVLM"):
        vp.load(str(tiny_pair(tmp_path)[0]), merge_blank=True)
