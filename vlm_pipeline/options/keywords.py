"""The options as keywords of the Python interface, for editors and type checkers. A test keeps them in step."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from vlm_pipeline.options.batch import Style
from vlm_pipeline.options.image import Detail, Fit, NormName
from vlm_pipeline.options.model import Device, Precision, Quant
from vlm_pipeline.options.rockchip import FamilyName


class LoadKeywords(TypedDict, total=False):
    quant: Quant | None
    vision_encoder: str | PathLike[str] | None
    precision: Precision | None
    merge_blank: bool
    max_context_len: int | None
    batch_size: int | None
    threads: int | None
    encoder_threads: int | None
    device: Device
    encoder_provider: str | None
    gpu_layers: int | None
    gpu_memory: float | None
    lora: str | PathLike[str] | None
    lora_scale: float
    family: FamilyName | None
    embedding_width: int | None
    encoder_input_shape: str | Sequence[int] | None
    img_start_token: str | None
    img_end_token: str | None
    img_content_token: str | None
    lib: str | PathLike[str] | None
    rkllm_version: str | None
    n_keep: int
    role: Literal["user", "tool"]
    keep_history: bool
    cpu_mask: str | int | None
    base_domain_id: int | None
    embed_flash: bool


class _AnswerKeywords(TypedDict, total=False):
    pages: str | int | None
    detail: Detail
    max_image_tokens: int | None
    fit: Fit | None
    image_background: str | Sequence[int] | None
    norm: NormName | None
    norm_mean: str | Sequence[float] | None
    norm_std: str | Sequence[float] | None
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float
    seed: int | None
    stop: Sequence[str] | None
    schema: Any
    choices: Sequence[str] | None
    regex: str | None
    sampling: Literal["greedy", "publisher"]
    beams: int | None
    extraction: Literal["auto", "per-field", "joint"]
    date_order: Literal["day-first", "month-first"] | None
    answer_start: str
    draft: str
    logprobs: int | None
    enable_thinking: bool
    skip_special_token: bool


class AskKeywords(_AnswerKeywords, total=False):
    video: str | PathLike[str] | None
    frames: int | None


class CaptionKeywords(_AnswerKeywords, total=False):
    style: Style | None
    prompt: str | None
    system: str | None
    prefix: str
    suffix: str
    review_below: float | None
    keywords: str | PathLike[str] | None
