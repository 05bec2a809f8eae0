"""Every family against transformers in float32, stage by stage, from our conversion and from llama.cpp's."""

import re
import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from tests import oracles
from tests.models.families.references import BUILDERS, QWEN3_5_TEXT, TEXT, edit_json
from vlm_pipeline.decoders.gguf.execution.inputs import from_tokens
from vlm_pipeline.decoders.gguf.text.prompt import IMAGE_ROW, PromptBuilder
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.messages import Message, RawPrompt
from vlm_pipeline.models.catalogue import ALIASES
from vlm_pipeline.models.loading import export_encoder, locate, open_family
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.runtime.sessions import open_session
from vlm_pipeline.samples import SAMPLES

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("own_store")]

STEPS = 10
QUESTION = "What is shown?"
HIGH = ImageOptions(detail="high")
WIDE = read_image(SAMPLES / "chelsea.png")
TALL = read_image(SAMPLES / "astronaut.png")[:170, 190:270]  # small, so that Qwen3-VL enlarges it
PICTURES = {"one": [WIDE], "two": [TALL, WIDE]}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in BUILDERS.items()}


@pytest.fixture(scope="module")
def pairs(references, tmp_path_factory):
    """Decoders by llama.cpp's converter. All share a folder, so each has to find its own mmproj."""
    folder, commands = tmp_path_factory.mktemp("pairs"), []
    for name, reference in references.items():
        source = reference.folder
        if name == "internvl":  # the converter passes over the encoder in transformers' layout
            source = internvl_as_its_publisher_saves_it(reference, folder / name)
        no_mtp = ["--no-mtp"] if name == "qwen3_5" else []
        commands.append(oracles.hf_to_gguf(source, folder / f"{name}.gguf", "f32", *no_mtp))
        commands.append(oracles.hf_to_gguf(source, folder / f"mmproj-{name}.gguf", "f32", "--mmproj"))
    oracles.convert(*commands)
    return {name: folder / f"{name}.gguf" for name in references}


def load(model, **options):
    quant = "f32" if model.is_dir() else None
    return closing(
        Pipeline.load(ModelOptions.of(dict(model=model, quant=quant, threads=1, **{"precision": "fp32"} | options)))
    )


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), atol=5e-4, rtol=1e-4)


def their_inputs(reference, pictures):
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": QUESTION}]
    text = reference.processor.tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return reference.processor(text=[text], images=[[Image.fromarray(each) for each in pictures]], return_tensors="pt")


def their_pixels(inputs):
    """A (3, H, W) array for each view."""
    pixels = inputs["pixel_values"].numpy()
    if "image_grid_thw" not in inputs:
        return list(pixels.reshape(-1, *pixels.shape[-3:]))
    grids, patch = inputs["image_grid_thw"].numpy(), round((pixels.shape[1] / 6) ** 0.5)
    return [
        rows.reshape(h // 2, w // 2, 2, 2, 3, 2, patch, patch)[..., 0, :, :]
        .transpose(4, 0, 2, 5, 1, 3, 6)
        .reshape(3, h * patch, w * patch)
        for (_, h, w), rows in zip(grids, np.split(pixels, grids.prod(1).cumsum()[:-1]), strict=True)
    ]


def their_embeddings(model, inputs):
    def joined(rows):
        return np.concatenate([each.reshape(-1, each.shape[-1]) for each in rows])

    given = {key: inputs[key] for key in ("pixel_values", "image_grid_thw") if key in inputs}
    features = model.model.get_image_features(**given, return_dict=True)
    return np.hstack([joined(rows) for rows in (features.pooler_output, *features.get("deepstack_features", []))])


def their_positions(model, inputs):
    if "image_grid_thw" not in inputs:
        return np.arange(inputs["input_ids"].shape[1])[:, None].repeat(3, axis=1)
    given = {key: inputs[key] for key in ("input_ids", "mm_token_type_ids", "image_grid_thw")}
    return model.model.get_rope_index(**given)[0][:, 0].T


def compare(reference, model_path, pictures):
    import torch

    model, inputs = reference.model, their_inputs(reference, pictures)
    with torch.no_grad():
        embeddings, prefill = their_embeddings(model, inputs), model(**inputs).logits[0]
        settings = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "do_sample": False}
        answer = model.generate(**inputs, max_new_tokens=STEPS + 1, **settings)
    chosen = answer.sequences[0, len(prefill) :].numpy()
    assert len(chosen) == STEPS + 1

    with load(model_path) as pipeline:
        engine, images = pipeline.decoder, [pipeline.prepare(each, HIGH) for each in pictures]
        pixels = [image.norm.normalise(view) for image in images for view in image.views.pixels]
        for ours, theirs in zip(pixels, their_pixels(inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)

        prompt = [Message("user", (*images, QUESTION))]
        tokens = PromptBuilder(engine.file.metadata, engine.tokenizer).tokenize(prompt, enable_thinking=False)
        assert (
            np.where(tokens == IMAGE_ROW, model.config.image_token_id, tokens).tolist()
            == inputs["input_ids"][0].tolist()
        )

        assert_close(np.concatenate([pipeline.embed(image) for image in images]), embeddings)

        runner, given = (
            engine.runner,
            from_tokens(engine.runner, tokens, [(each, pipeline.embed(each)) for each in images]),
        )
        np.testing.assert_array_equal(given.positions, their_positions(model, inputs))
        assert_close(runner.step(0, given.rows[None], given.positions[None], every=True)[1][0], prefill)
        for step in range(STEPS):
            position = np.full((1, 1, 3), given.positions.max() + 1 + step)
            logits = runner.step(0, runner.embed(chosen[step : step + 1])[None], position)[1]
            assert_close(logits[0], answer.logits[step + 1])

    # The scheduler counts positions by itself, so the whole path is checked too.
    with load(model_path) as pipeline:
        ends = [index for index, token in enumerate(chosen) if token in engine.tokenizer.end_tokens]
        said = [token for token in chosen[: min(ends, default=None)] if not engine.tokenizer.is_control(token)]
        *_, last = pipeline.respond(prompt, GenerationOptions(max_new_tokens=len(chosen)))
        assert last.answer.text.strip() == b"".join(map(engine.tokenizer.piece, said)).decode(errors="replace").strip()


@pytest.mark.parametrize("pictures", PICTURES)
@pytest.mark.parametrize("family", BUILDERS)
def test_our_conversion_matches_transformers(references, family, pictures):
    compare(references[family], references[family].folder, PICTURES[pictures])


@pytest.mark.parametrize("pictures", PICTURES)
@pytest.mark.parametrize("family", BUILDERS)
def test_llama_cpps_conversion_matches_transformers(references, pairs, family, pictures):
    compare(references[family], pairs[family], PICTURES[pictures])


@pytest.mark.parametrize("family", BUILDERS)
def test_views_have_the_publishers_shape_for_any_image(references, family):
    reference, random = references[family], np.random.default_rng(0)
    processor = open_family(locate(ModelOptions(model=reference.folder, quant="f32"), silent).mmproj, ModelOptions())
    sizes = [(84, 84), (119, 119), (168, 336), (42, 70), (10, 900), *random.integers(20, 500, (25, 2))]
    for size in sizes:
        picture = np.zeros((*size, 3), np.uint8)
        theirs = [view.shape[1:] for view in their_pixels(their_inputs(reference, [picture]))]
        assert [view.shape[:2] for view in processor.view(picture, HIGH).pixels] == theirs, size


@pytest.mark.parametrize("family", BUILDERS)
def test_int8_stays_close_to_fp32(references, family):
    rows = []
    for precision in ("int8", "fp32"):
        with load(references[family].folder, precision=precision) as pipeline:
            rows.append(pipeline.embed(pipeline.prepare(SAMPLES / "rocket.jpg", ImageOptions(detail="low"))))
    assert 0 < np.linalg.norm(rows[0] - rows[1]) / np.linalg.norm(rows[1]) < 0.08


@pytest.mark.parametrize("family", BUILDERS)
def test_an_export_takes_only_pixels_and_gives_the_same_rows(references, family, tmp_path):
    import onnx

    export_encoder(ModelOptions(model=references[family].folder, quant="f32"), tmp_path / "encoder.onnx", silent)
    onnx.checker.check_model(tmp_path / "encoder.onnx", full_check=True)
    assert {node.domain for node in onnx.load(tmp_path / "encoder.onnx").graph.node} == {""}
    session = open_session(tmp_path / "encoder.onnx", threads=1)
    (pixel,) = session.get_inputs()
    picture = read_image(SAMPLES / "astronaut.png")[: pixel.shape[2], : pixel.shape[3]]
    with load(references[family].folder) as pipeline:
        norm = pipeline.vision.processor.norm
        rows = pipeline.vision.encoder.encode(picture, norm)
    assert_close(session.run(None, {"pixel": norm.normalise(picture)[None]})[0], rows)


def relaid(reference, folder, renames, more=None):
    """A copy of a checkpoint with its tensors renamed, whatever names transformers saved them under."""
    from safetensors.numpy import save_file

    shutil.copytree(reference.folder, folder)
    tensors = {name: value.numpy() for name, value in reference.model.state_dict().items()} | (more or {})
    for old, new in renames.items():
        tensors = {re.sub(old, new, name): value for name, value in tensors.items()}
    save_file({name: value for name, value in tensors.items() if name != "dropped"}, folder / "model.safetensors")
    return folder


def test_qwen2_5_vl_as_published(references, tmp_path):
    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        config |= text | {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        for default in ("patch_size", "spatial_merge_size", "window_size"):
            del config["vision_config"][default]

    def use_pixel_counts(processor):
        size = processor.pop("size")
        processor |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}

    def lose_markers(tokenizer):
        added = {str(token["id"]): token for token in tokenizer["added_tokens"]}
        edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(added_tokens_decoder=added))
        del tokenizer["added_tokens"][1:]

    reference = references["qwen2_5_vl"]
    folder = relaid(reference, tmp_path / "old", {r"model\.visual": "visual", r"\.language_model": ""})
    edit_json(folder / "config.json", flatten)
    edit_json(folder / "preprocessor_config.json", use_pixel_counts)
    edit_json(folder / "tokenizer.json", lose_markers)
    compare(reference, folder, [TALL])


def test_qwen3_5_with_its_prediction_layers(references, tmp_path):
    extra = {name: np.ones(64, np.float32) for name in ("mtp.norm.weight", "mtp.layers.0.input_layernorm.weight")}
    compare(references["qwen3_5"], relaid(references["qwen3_5"], tmp_path / "mtp", {}, extra), [TALL])


def internvl_as_its_publisher_saves_it(reference, folder):
    weights = {name: value.numpy() for name, value in reference.model.state_dict().items()}
    fused = {
        name.replace("attention.q_proj", "attn.qkv"): np.concatenate(
            [weights[name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
        )
        for name in weights
        if ".attention.q_proj" in name
    }
    renames = {
        r".*\.attention\.[qkv]_proj.*": "dropped",
        r"model\.vision_tower": "vision_model",
        r"model\.language_model": "language_model.model",
        "^lm_head": "language_model.lm_head",
        r"encoder\.layer\.": "encoder.layers.",
        "cls_token": "class_embedding",
        "position_embeddings": "position_embedding",
        r"patch_embeddings\.projection": "patch_embedding",
        r"attention\.projection_layer": "attn.proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "lambda_": "ls",
        r".*projector\.layer_norm": "mlp1.0",
        r".*projector\.linear_1": "mlp1.1",
        r".*projector\.linear_2": "mlp1.3",
    }
    folder = relaid(reference, folder, renames, fused)

    def rename(config):
        config |= {"model_type": "internvl_chat", "llm_config": config.pop("text_config")}
        config["architectures"] = ["InternVLChatModel"]
        config["vision_config"] |= {"image_size": 84, "patch_size": 14}

    edit_json(folder / "config.json", rename)
    # Its template knows nothing of images, so the line break after one has to come from the family.
    plain = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(plain + "{{ '<|im_start|>assistant\n' }}")
    return folder


def test_internvl_in_the_publishers_own_layout(references, tmp_path):
    reference = references["internvl"]
    compare(reference, internvl_as_its_publisher_saves_it(reference, tmp_path / "own"), PICTURES["two"])


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
TEXT_MODELS = {
    "Llama": TEXT | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1000.0, **LLAMA3}},
    "Qwen2": TEXT | {"tie_word_embeddings": True},
    "Qwen3": TEXT | {"head_dim": 48},
    "Qwen3_5": QWEN3_5_TEXT,
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models_convert(name, tmp_path):
    import transformers

    model_class = getattr(transformers, f"{name}ForCausalLM")
    model = oracles.save_random_model(tmp_path, model_class, model_class.config_class(**TEXT_MODELS[name]))
    tokens = tuple(range(40, 120))
    with load(tmp_path, precision=None) as pipeline:
        assert pipeline.vision is None
        assert_close(pipeline.decoder.forward(RawPrompt(tokens), "logits"), oracles.transformers_logits(model, tokens))


def test_real_smolvlm_from_llama_cpps_converter_answers_like_ours(tmp_path):
    from vlm_pipeline.models.store import hub

    checkpoint = hub.Repository(ALIASES["smolvlm-256m"]).download(hub.CHECKPOINT_FILES, silent)
    oracles.convert(
        oracles.hf_to_gguf(checkpoint, tmp_path / "text.gguf", "bf16"),
        oracles.hf_to_gguf(checkpoint, tmp_path / "mmproj.gguf", "f16", "--mmproj"),
    )
    answers = []
    for model, quant in ((tmp_path / "text.gguf", None), (checkpoint, "bf16")):
        with closing(Pipeline.load(ModelOptions(model=model, quant=quant, precision="fp32", threads=1))) as pipeline:
            prompt = [Message("user", (pipeline.prepare(WIDE, ImageOptions(detail="low")), "Describe the image."))]
            *_, last = pipeline.respond(prompt, GenerationOptions(max_new_tokens=20))
            answers.append((last.answer.text, last.answer.prompt_tokens))
    assert answers[0] == answers[1]
    assert "cat" in answers[0][0]
