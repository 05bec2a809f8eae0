"""Small random checkpoints of each family's true architecture, with transformers' own processors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.oracles import save_random_model
from tests.qwen_checkpoint import TEMPLATE

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_MARKER = 260  # after the byte tokenizer's own and the two of a turn
QWEN_IDS = {
    f"{name}_token_id": FIRST_MARKER + index
    for index, name in enumerate(["vision_start", "vision_end", "image", "video"])
}
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": None,
}
QWEN_VISION = {"depth": 4, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "out_hidden_size": 64}
QWEN3_VISION = QWEN_VISION | {"num_position_embeddings": 49}
TILE_VISION = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 4, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@dataclass
class Reference:
    folder: Path
    model: Any
    processor: Any


def _rope(**more):
    # A low base, so that every pair turns enough for a wrong axis to show.
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, **more}}


def _save(folder, model_class, config, images, processor_class, markers, image, named=None, **settings):
    from transformers import AutoTokenizer

    model = save_random_model(folder, model_class, config)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens={})
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *markers], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace(QWEN_IMAGE, image)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)

    class WithoutVideo(processor_class):
        """Video processors need torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = AutoTokenizer.from_pretrained(folder, **({"extra_special_tokens": named} if named else {}))
    processor = WithoutVideo(images, tokenizer, None, chat_template=tokenizer.chat_template, **settings)
    return Reference(folder, model, processor)


def _qwen(folder, model_class, config, processor_class, **pixels):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    images = Qwen2VLImageProcessorPil(**pixels)
    return _save(folder, model_class, config, images, processor_class, QWEN_MARKERS, QWEN_IMAGE)


def qwen2_5_vl(folder):
    import transformers as t

    config = t.Qwen2_5_VLConfig(
        text_config=TEXT | _rope(mrope_section=[4, 6, 6]),
        vision_config=QWEN_VISION | {"fullatt_block_indexes": [1, 3]},
        **QWEN_IDS,
    )
    size = {"shortest_edge": 3136, "longest_edge": 12845056}
    return _qwen(folder, t.Qwen2_5_VLForConditionalGeneration, config, t.Qwen2_5_VLProcessor, size=size)


def _qwen3(folder, model_class, config):
    from transformers import Qwen3VLProcessor

    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    return _qwen(folder, model_class, config, Qwen3VLProcessor, size=size, patch_size=16, **HALVES)


def qwen3_vl(folder):
    import transformers as t

    config = t.Qwen3VLConfig(
        text_config=TEXT | {"head_dim": 32} | _rope(mrope_section=[6, 5, 5], mrope_interleaved=True),
        vision_config=QWEN3_VISION | {"deepstack_visual_indexes": [0, 2]},
        tie_word_embeddings=True,
        **QWEN_IDS,
    )
    return _qwen3(folder, t.Qwen3VLForConditionalGeneration, config)


QWEN3_5_TEXT = TEXT | {
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    **_rope(mrope_section=[3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25),
}


def qwen3_5(folder):
    import transformers as t

    config = t.Qwen3_5Config(text_config=dict(QWEN3_5_TEXT), vision_config=dict(QWEN3_VISION), **QWEN_IDS)
    return _qwen3(folder, t.Qwen3_5ForConditionalGeneration, config)


def internvl(folder):
    import transformers as t
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil

    # The published models declare dynamic RoPE scaling, which changes nothing within their context.
    text = TEXT | {"model_type": "qwen2"} | _rope(rope_type="dynamic", factor=2.0)
    vision = TILE_VISION | {"image_size": 84, "attention_bias": True, "architectures": ["InternVisionModel"]}
    config = t.InternVLConfig(
        text_config=text | {"architectures": ["Qwen2ForCausalLM"]},
        vision_config=vision,
        image_token_id=FIRST_MARKER + 2,
        tie_word_embeddings=False,
    )
    images = GotOcr2ImageProcessorPil(size={"height": 84, "width": 84})
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    parts = images, t.InternVLProcessor, named.values(), r"<IMG_CONTEXT>\n", named
    return _save(folder, t.InternVLForConditionalGeneration, config, *parts, image_seq_length=9)


def smolvlm2(folder):
    import transformers as t
    from transformers.models.smolvlm import processing_smolvlm
    from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

    processing_smolvlm.num2words = processing_smolvlm.num2words or str  # demanded, but only used for video
    config = t.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | _rope(),
        vision_config=TILE_VISION | {"image_size": 64, "patch_size": 16},
        image_token_id=FIRST_MARKER,
        pad_token_id=None,
    )
    images = SmolVLMImageProcessorPil(size={"longest_edge": 192}, max_image_size={"longest_edge": 64}, **HALVES)
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    markers = ["<image>", "<fake_token_around_image>", "<global-img>", *places]
    parts = images, t.SmolVLMProcessor, markers, "<image>"
    return _save(folder, t.SmolVLMForConditionalGeneration, config, *parts, image_seq_len=4)


BUILDERS = {build.__name__: build for build in (smolvlm2, qwen2_5_vl, qwen3_vl, qwen3_5, internvl)}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
