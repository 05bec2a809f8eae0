"""SmolVLM-256M against what transformers gave in float32."""

import json
from threading import Event

import numpy as np
import pytest

import vlm_pipeline as vp
from tests.parity import cases
from vlm_pipeline.decoders.gguf.text.prompt import IMAGE_ROW, PromptBuilder
from vlm_pipeline.messages import Message
from vlm_pipeline.options.image import ImageOptions

EXPECTED = json.loads(cases.EXPECTED.read_bytes())


@pytest.fixture(scope="module")
def exact(vlm_home):
    with vp.load("smolvlm-256m", quant="f32", precision="fp32") as loaded:
        yield loaded


def prompt_ids(model, image):
    engine = model.pipeline.decoder
    builder = PromptBuilder(engine.file.metadata, engine.tokenizer)
    ids = builder.tokenize([Message("user", (image, cases.QUESTION))], enable_thinking=False)
    return np.where(ids == IMAGE_ROW, EXPECTED["image_token"], ids).astype(np.int32)


@pytest.mark.parametrize("case", EXPECTED["prompts"], ids=lambda case: f"{case['size']}-{case['detail']}")
def test_tiles_token_ids_and_pixels_are_the_references(exact, model, case):
    rgb, options = cases.pattern(*case["size"]), ImageOptions(detail=case["detail"])
    for each in (model, exact):
        image = each.pipeline.prepare(rgb, options)
        ids = prompt_ids(each, image)
        assert list(image.views.tiles) == case["tiles"]
        assert (len(ids), cases.digest(ids)) == (case["token_count"], case["token_ids"])
    assert cases.digest(np.stack(image.views.pixels)) == case["pixels"]


def answer_case(case):
    """The publisher's tiles take as long in float32 as all the other cases together."""
    marks = [pytest.mark.full] if case["detail"] == "high" else []
    return pytest.param(case, id="-".join([*case["images"], case["detail"]]), marks=marks)


@pytest.mark.parametrize("case", [answer_case(case) for case in EXPECTED["answers"]])
def test_float32_answers_are_the_references(exact, samples, case):
    images = [samples / name for name in case["images"]]
    answer = exact.ask(case["question"], images, detail=case["detail"], max_new_tokens=cases.ANSWER_TOKENS)
    assert (answer.text, answer.completion_tokens) == (case["text"], case["tokens"])


@pytest.mark.parametrize("name", ["chelsea.png", "text.png"])  # neither is used to calibrate
def test_int8_embeddings_stay_close_to_float32(exact, model, samples, name):
    image = exact.pipeline.prepare(samples / name, ImageOptions(detail="low"))
    wanted, got = (each.pipeline.vision.embed(image.views, image.norm, image.key, Event()) for each in (exact, model))
    cosines = np.sum(wanted * got, axis=1) / np.linalg.norm(wanted, axis=1) / np.linalg.norm(got, axis=1)
    # Quantising with one scale for each tensor and no smoothing gives 0.988 and 0.95.
    assert cosines.mean() > 0.996
    assert cosines.min() > 0.97


@pytest.mark.parametrize("detail", ["low", "high"])
def test_one_resize_gives_nearly_the_publishers_pixels(exact, model, samples, detail):
    wanted, got = (
        np.stack(each.pipeline.prepare(samples / "coffee.png", ImageOptions(detail=detail)).views.pixels).astype(int)
        for each in (exact, model)
    )
    assert np.abs(wanted - got).mean(axis=(1, 2, 3)).max() < 1
