"""The families that Rockchip exports encoders for, as data, and the loading of such an encoder."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image

from vlm_pipeline.decoders.rkllm.profile import Template
from vlm_pipeline.decoders.rkllm.values import Markers
from vlm_pipeline.encoders.base import Embeddings, Encoder, ImageProcessor, Views
from vlm_pipeline.encoders.exported_encoder import ExportedEncoder
from vlm_pipeline.encoders.geometry import fit
from vlm_pipeline.encoders.normalise import PRESETS, Preset
from vlm_pipeline.encoders.rknn_encoder import RknnEncoder
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.errors import InputError, ModelError, VlmError
from vlm_pipeline.images import Rgb
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import EXPORTED_SUFFIXES, ModelOptions
from vlm_pipeline.options.rockchip import FamilyName
from vlm_pipeline.runtime.fair_lock import GPU_LOCK

EXPORTED_ENCODER_OPTIONS = ("family", "encoder_input_shape", "img_start_token", "img_end_token")


@dataclass(frozen=True, kw_only=True)
class ExportedFamily:
    """An `ImageProcessor` that shows one padded view, as Rockchip's demo does."""

    page_prompt: ClassVar[str] = ""
    prefers_questions: ClassVar[bool] = False

    size: tuple[int, int]  # height and width of the encoder's input
    norm: Preset
    cell: int  # pixels on the side of one token
    count: Callable[[int, int], int] = lambda rows, columns: rows * columns
    has_grid: bool = False  # M-RoPE gives each token its row and column
    outputs: int = 1
    widths: Mapping[str, int]  # hidden size, by the parameter count in a model's name
    markers: Markers  # for the RKLLM runtime
    template: Template | None
    one_image_before_1_3: bool = False
    placeholder: str = "<image>"  # what the publisher's chat template writes, for the GGUF engine
    around: tuple[str, str]  # and what its processor puts before and after the rows

    def view(self, rgb: Rgb, options: ImageOptions) -> Views:
        height, width = self.size
        grid = height // self.cell, width // self.cell
        tokens = self.count(*grid)
        if options.detail == "high":
            raise InputError(
                "An encoder exported for Rockchip sees one view, so [[detail=high]] cannot tile. Leave it out."
            )
        if options.max_image_tokens is not None and options.max_image_tokens < tokens:
            raise InputError(f"This encoder always gives {tokens} tokens. Raise [[max_image_tokens]], or leave it out.")
        return Views(
            pixels=(fit(rgb, width, height, options, "letterbox", Image.Resampling.BILINEAR),),
            layout=tuple(part for part in (self.around[0], tokens, self.around[1]) if part),
            placeholder=self.placeholder,
            token_grid=grid if self.has_grid else None,
        )

    def widths_of(self, model: Path) -> tuple[int, ...]:
        """The hidden size of the model that the file is named after, or else all of the family's."""
        sizes = re.findall(r"(?<![\d.])\d+(?:\.\d+)?[bm](?![a-z])", model.name.lower())
        named = {self.widths[size] for size in sizes if size in self.widths}
        return tuple(sorted(named or set(self.widths.values())))


_CHATML = Template(
    system="<|im_start|>system\n{}<|im_end|>\n",
    prefix="<|im_start|>user\n",
    postfix="<|im_end|>\n<|im_start|>assistant\n",
    next_turn="<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n<|im_start|>user\n",
)
_HELPFUL_CHATML = replace(_CHATML, default_system="You are a helpful assistant.")
_QWEN2 = ExportedFamily(
    size=(392, 392),
    norm=PRESETS["clip"],
    cell=28,
    has_grid=True,
    widths={"2b": 1536, "7b": 3584},
    markers=Markers("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    template=_HELPFUL_CHATML,
    placeholder="<|vision_start|><|image_pad|><|vision_end|>",
    around=("<|vision_start|>", "<|vision_end|>"),
)
_QWEN3 = replace(_QWEN2, size=(448, 448), norm=PRESETS["siglip"], cell=32, template=_CHATML)

EXPORTED_FAMILIES: dict[FamilyName, ExportedFamily] = {
    "smolvlm": ExportedFamily(
        size=(512, 512),
        norm=PRESETS["siglip"],
        cell=64,
        widths={"256m": 576, "500m": 960},
        markers=Markers("", "", "<image>"),
        template=Template(
            system="<|im_start|>System: {}<end_of_utterance>\n",
            prefix="<|im_start|>",
            postfix="<end_of_utterance>\nAssistant:",
            next_turn="<end_of_utterance>\nAssistant: {}<end_of_utterance>\nUser: ",
            required=True,
        ),
        around=("<fake_token_around_image><global-img>", "<fake_token_around_image>"),
    ),
    "qwen2-vl": _QWEN2,
    "qwen2.5-vl": replace(_QWEN2, widths={"3b": 2048, "7b": 3584}),
    "qwen3-vl": replace(_QWEN3, outputs=4, widths={"2b": 2048, "4b": 2560, "8b": 4096}, one_image_before_1_3=True),
    "qwen3.5": replace(
        _QWEN3,
        widths={"0.8b": 1024, "2b": 2048, "4b": 2560, "9b": 4096},
        template=replace(_CHATML, thinking=("<think>\n\n</think>\n\n", "<think>\n")),
    ),
    "internvl3": ExportedFamily(
        size=(448, 448),
        norm=PRESETS["imagenet"],
        cell=28,
        widths={"1b": 896, "2b": 1536, "8b": 3584},
        markers=Markers("<img>", "</img>", "<IMG_CONTEXT>"),
        template=_CHATML,
        around=("<img>", "</img>"),
    ),
    "minicpm-v": ExportedFamily(
        size=(448, 448),
        norm=PRESETS["siglip"],
        cell=14,
        count=lambda rows, columns: 64,  # its resampler has a fixed number of queries
        widths={"8b": 3584},
        markers=Markers("<image>", "</image>", "<unk>"),
        template=_HELPFUL_CHATML,
        around=("<image>", "</image>\n"),
    ),
    "deepseek-ocr": ExportedFamily(
        size=(448, 448),
        norm=PRESETS["siglip"],
        cell=64,
        count=lambda rows, columns: rows * (columns + 1) + 1,  # a token ends each row, and one the view
        widths={"3b": 1280},
        markers=Markers("", "", "<｜▁pad▁｜>"),
        template=None,
        around=("", ""),
    ),
}


def load_exported_vision(options: ModelOptions, width: int | None, processor: ImageProcessor | None = None) -> Vision:
    """`width` is that of a whole row, if known. `processor` is the model's own, used if no family is named."""
    path = check_encoder_options(options)
    family = EXPORTED_FAMILIES[options.rockchip.family] if options.rockchip.family else None
    processor = family or processor
    if processor is None:
        raise InputError(
            f"{path.name} does not say how images are prepared. Give [[family]]: {', '.join(EXPORTED_FAMILIES)}."
        )
    if family is None and (
        name := next((each for each in options.changed() if each in EXPORTED_ENCODER_OPTIONS), None)
    ):
        raise InputError(f"[[{name}]] adjusts a family's settings. Give [[family]] too.")
    if path.suffix.lower() == ".rknn":
        processor = _adjust(family, options, None) if family else processor
        encoder: Encoder = RknnEncoder(path, processor.norm)
    else:
        encoder = onnx = _open_onnx(path, options, family)
        processor = _adjust(family, options, onnx) if family else processor
    if width is not None:
        encoder = _WidthCheck(encoder, width)
    return Vision(processor, encoder)


def check_encoder_options(options: ModelOptions) -> Path:
    """The encoder's file, once it is known to exist and to suit the other options."""
    path = options.vision_encoder
    if path is None or path.suffix.lower() not in EXPORTED_SUFFIXES:
        raise ModelError(
            f"[[vision_encoder]] must be an .onnx or .rknn file here, not {path}. `vlm export` writes one."
        )
    if not path.is_file():
        raise ModelError(f"{path} does not exist. Check [[vision_encoder]].")
    on_npu = path.suffix.lower() == ".rknn"
    for name in options.changed():
        if name == "merge_blank":
            raise InputError(f"[[merge_blank]] cannot apply: {path.name} is already compiled. Leave it out.")
        if name == "precision" and (on_npu or options.precision != "fp32"):
            raise InputError(f"[[precision]] cannot apply: {path.name} runs as it was exported. Leave it out.")
        if on_npu and name in ("encoder_threads", "encoder_provider"):
            raise InputError(f"[[{name}]] cannot apply: {path.name} runs on the NPU. Leave it out.")
    return path


def _open_onnx(path: Path, options: ModelOptions, family: ExportedFamily | None) -> ExportedEncoder:
    from vlm_pipeline.runtime.gpu import GPUS, has_fused_attention, start_provider
    from vlm_pipeline.runtime.sessions import open_session

    device = options.encoder_provider or options.device
    # No probe compares someone else's graph with the CPU, so it takes only a GPU that is named.
    provider = start_provider("cpu" if device == "auto" else device)
    threads = options.encoder_threads or options.threads
    is_wrong = provider in GPUS and not has_fused_attention(provider, 64, np.float32)
    try:
        with GPU_LOCK if provider in GPUS else nullcontext():
            session = open_session(
                path, provider, threads, optimise=True, on_cpu="MultiHeadAttention" if is_wrong else ""
            )
    except VlmError as error:
        raise ModelError(error.template) from error
    patch = family.cell // 2 if family and family.has_grid else None  # 2x2 patches make a token
    return ExportedEncoder(session, path, patch)


def _adjust(family: ExportedFamily, options: ModelOptions, onnx: ExportedEncoder | None) -> ExportedFamily:
    """The family, with what the file and the flags say in place of its defaults."""
    stated, given = onnx.size if onnx else None, options.rockchip.encoder_input_shape
    if stated and given and stated != given:
        raise InputError(f"The encoder takes {stated[0]}x{stated[1]} images. Leave out [[encoder_input_shape]].")
    size = stated or given or family.size
    if onnx and (tokens := onnx.tokens) and not family.has_grid:
        family = replace(family, count=lambda rows, columns: tokens)
    elif any(side % family.cell for side in size):
        raise InputError(
            f"A {options.rockchip.family} encoder cannot take {size[0]}x{size[1]} images: both sides are multiples "
            f"of {family.cell}. Check [[family]] and [[encoder_input_shape]]."
        )
    start, end = options.rockchip.img_start_token, options.rockchip.img_end_token
    around = family.around[0] if start is None else start, family.around[1] if end is None else end
    return replace(family, size=size, around=around)


@dataclass(frozen=True)
class _WidthCheck(Encoder):
    encoder: Encoder
    width: int

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        rows = self.encoder.encode(rgb, norm)
        if rows.shape[1] != self.width:
            raise ModelError(
                f"The encoder's embeddings are {rows.shape[1]} wide but the decoder takes "
                f"{self.width}. Use an encoder exported from the same model."
            )
        return rows

    def close(self) -> None:
        self.encoder.close()
