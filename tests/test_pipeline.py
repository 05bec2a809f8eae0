"""Sequencing, caching and attachments, with a scripted model."""

import numpy as np
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.scripted import VIEW_TOKENS, ScriptedDecoder, ScriptedEncoder, ScriptedProcessor, scripted_pipeline
from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.pipeline import Pipeline


def plain(level, shape=(8, 12)):
    return np.full((*shape, 3), level, np.uint8)


@pytest.fixture
def scripted():
    return vp.Model(scripted_pipeline())


def encodings(model):
    return model.pipeline.vision.encoder.calls


def test_images_keep_their_order(scripted):
    assert scripted.ask("hi", [plain(9), plain(3), plain(7)]).text == "9,9,9 3,3,3 7,7,7 hi"


def test_embeddings_are_cached_by_pixels_and_preprocessing(scripted):
    for count, (image, options) in [
        (1, (plain(1), {})),
        (1, (plain(1), {})),
        (2, (plain(2), {})),
        (3, (plain(1), {"norm": "clip"})),
        (4, (plain(1), {"fit": "letterbox"})),
        (5, (plain(1), {"fit": "letterbox", "image_background": (0, 0, 0)})),
        (5, (plain(1), {})),
    ]:
        scripted.ask("hi", [image], detail="low", **options)
        assert encodings(scripted) == count


def test_the_cache_is_bounded_but_a_conversation_keeps_its_images():
    vision = Vision(ScriptedProcessor(), ScriptedEncoder(), cache_bytes=2 * VIEW_TOKENS * 3 * 4)
    model = vp.Model(Pipeline("scripted", ScriptedDecoder(), vision))
    chat = model.chat()
    chat.ask("first", [plain(0)], detail="low")
    for level in (1, 2, 0, 3, 4):
        model.ask("other", [plain(level)], detail="low")
    assert encodings(model) == 6
    assert chat.ask("second").text.startswith("0,0,0 first")
    assert encodings(model) == 6


def test_failed_and_cancelled_turns_leave_the_history(scripted):
    chat = scripted.chat(system="rule")
    with pytest.raises(vp.ContextOverflowError):
        chat.ask("word " * 600)
    cancelled = chat.stream("dropped", [plain(1)])
    cancelled.close()
    assert cancelled.collect().finish_reason == "cancelled"
    assert encodings(scripted) == 0
    assert chat.ask("kept").text == "rule kept"


def test_a_text_model_refuses_images():
    with pytest.raises(vp.InputError, match="no vision encoder"):
        vp.Model(Pipeline("text", ScriptedDecoder(), None)).ask("hi", [plain(1)])


@pytest.mark.parametrize(("pages", "seen"), [(None, [10, 20, 30]), ("2-", [20, 30]), (3, [30])])
def test_every_chosen_page_is_shown(scripted, tmp_path, pages, seen):
    first, *rest = (Image.fromarray(plain(level)) for level in (10, 20, 30))
    first.save(tmp_path / "scan.tiff", save_all=True, append_images=rest)
    answer = scripted.ask("hi", [tmp_path / "scan.tiff"], pages=pages)
    assert answer.text.split()[:-1] == [f"{level},{level},{level}" for level in seen]


def test_video_frames_come_with_their_times(scripted, tmp_path):
    import cv2

    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for index in range(40):
        writer.write(plain(0 if index < 20 else 255, (32, 32)))
    writer.release()
    words = scripted.ask("hi", video=tmp_path / "clip.avi", frames=2).text.split()
    assert [int(colour.split(",")[0]) > 128 for colour in words[:2]] == [False, True]
    assert " ".join(words[2:]) == "Frame at 1.0 s: Frame at 3.0 s: hi"


@pytest.mark.parametrize(
    ("name", "black", "white"),
    [
        ("imagenet", [-2.1179, -2.0357, -1.8044], [2.2489, 2.4286, 2.6400]),
        ("clip", [-1.7923, -1.7521, -1.4802], [1.9303, 2.0749, 2.1459]),
        ("siglip", [-1] * 3, [1] * 3),
        ("divide_255", [0] * 3, [1] * 3),
        ("divide_128_sub_1", [-1] * 3, [127 / 128] * 3),
    ],
)
def test_presets_give_the_published_ranges(name, black, white):
    planes = PRESETS[name].normalise(np.array([[[0] * 3, [255] * 3]], np.uint8))
    np.testing.assert_allclose(planes[:, 0].T, [black, white], atol=1e-4)
