from dataclasses import replace

import pytest

from tests.scripted import ScriptedProcessor, scripted_pipeline
from tests.ui.server.serving import RED, error_of, image, picture, running
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import images_in
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.server.fitting import ANSWER_ROOM, MIN_IMAGE_TOKENS

CONTEXT = 4096


class ElasticProcessor(ScriptedProcessor):
    """A token for each column of pixels, up to the limit, as with models of any resolution."""

    def view(self, rgb, options):
        tokens = min(rgb.shape[1], options.max_image_tokens or rgb.shape[1])
        views = super().view(rgb, replace(options, detail="low"))
        return replace(views, layout=(tokens,))


@pytest.fixture(scope="module")
def elastic():
    pipeline = scripted_pipeline(lambda prompt, options: ["ok"], context_length=CONTEXT)
    pipeline.vision.processor, pipeline.embed = ElasticProcessor(), lambda image, cancel: None
    with running(pipeline) as server:
        yield server


def shown(server, widths, words=0, **fields):
    reply = server.chat("word " * words, *(image(picture(RED, size=(width, 1))) for width in widths), **fields)
    assert reply.status_code == 200, reply.text
    return [each.views.tokens for each in images_in(server.asked[0])], reply.json()["notes"]


def test_detail_is_kept_while_the_answer_has_room(elastic):
    assert shown(elastic, [CONTEXT - ANSWER_ROOM]) == ([CONTEXT - ANSWER_ROOM], [])
    assert shown(elastic, [CONTEXT - ANSWER_ROOM + 1])[0] == [CONTEXT - ANSWER_ROOM]
    assert shown(elastic, [CONTEXT - 10], max_tokens=10) == ([CONTEXT - 10], [])


def test_the_largest_images_give_way_first(elastic):
    sizes, notes = shown(elastic, [100, 5000, 3000], words=484)
    assert sizes == [100, 1500, 1500]
    assert notes == ["Detail was lowered for 2 of 3 images, from 8100 tokens to 3100, to fit the context of 4096."]


def test_the_least_detail_is_answered_if_it_fits_and_else_refused_with_the_numbers(elastic):
    assert shown(elastic, [500] * 2, words=4000)[0] == [MIN_IMAGE_TOKENS] * 2
    reply = elastic.chat("word " * 4090, image(picture(RED, size=(500, 1))))
    assert f"{4090 + MIN_IMAGE_TOKENS} tokens but the context holds 4096" in error_of(reply)


def test_the_last_image_is_seen_by_a_decoder_that_skips_earlier_turns(serve, monkeypatch):
    pipeline = scripted_pipeline(context_length=64)
    generate = pipeline.decoder.generate
    monkeypatch.setattr(pipeline.decoder, "generate", lambda prompt, *rest: generate(prompt[-1:], *rest))
    turns = [{"role": "user", "content": [image(picture((shade, 0, 0)))]} for shade in range(8)]
    reply = serve(pipeline).post("/v1/chat/completions", {"messages": turns})
    assert reply.json()["choices"][0]["message"]["content"] == "7,0,0"


def test_an_encoder_that_cannot_tile(serve):
    class OneView(ScriptedProcessor):
        def view(self, rgb, options):
            if options.detail == "high":
                raise InputError("It cannot tile.")
            return super().view(rgb, options)

    pipeline = scripted_pipeline()
    pipeline.vision.processor = OneView()
    (note,) = serve(pipeline).chat(*[image(picture(RED), detail="high")] * 2).json()["notes"]
    assert "High detail was not applied" in note
    with pytest.raises(InputError, match="cannot tile"):
        serve(pipeline, image_options=ImageOptions(detail="high"))
