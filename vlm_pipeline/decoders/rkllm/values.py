"""What goes into the binding and what comes out, as plain values."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Mode = Literal["generate", "hidden", "logits"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The defaults are Rockchip's recipe for greedy decoding."""

    top_k: int = 1
    top_p: float = 1.0
    temperature: float = 1.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1


@dataclass(frozen=True)
class Markers:
    """The runtime replaces a placeholder by `start`, one `content` token for each row, and `end`."""

    start: str = ""
    end: str = ""
    content: str = ""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is fixed when a model is loaded."""

    max_context_len: int = 4096
    max_new_tokens: int = 1024
    n_keep: int = -1
    sampling: Sampling = field(default_factory=Sampling)
    skip_special_token: bool = True
    ignore_eos_token: bool = False  # from 1.3.0
    is_async: bool = False  # use rkllm_run_async, which hangs on some releases, in place of a thread
    image_markers: Markers = field(default_factory=Markers)
    base_domain_id: int | None = None  # None follows the chip
    cpu_mask: int | None = None  # None takes the chip's four fastest
    embed_flash: bool = True
    n_batch: int = 1
    use_cross_attn: bool = False
    row_width: int | None = None  # if given, embeddings of any other width are refused


@dataclass(frozen=True)
class Images:
    embeddings: NDArray[np.float32]  # (images, tokens, width)
    size: tuple[int, int]  # height and width of the encoder's input, not of the photo


@dataclass(frozen=True)
class Videos:
    embeddings: NDArray[np.float32]  # (videos, frames, tokens, width)
    size: tuple[int, int]
    markers: Markers


@dataclass(frozen=True)
class Multimodal:
    """Text with one `<image>` for each image, and from 1.3.0 one `<video>` for each video."""

    prompt: str
    images: Images | None = None
    videos: Videos | None = None


# Text, token ids, (T, H) or (1, T, H) embeddings, or text with images.
Input = str | list[int] | tuple[int, ...] | NDArray[np.integer] | NDArray[np.floating] | Multimodal


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    mode: Mode = "generate"
    role: Literal["user", "tool"] = "user"
    enable_thinking: bool = False
    keep_history: bool = False
    lora: str | None = None  # the name given to `load_lora`
    save_prompt_cache: str | None = None  # a file to write
    sampling: Sampling | None = None  # from 1.3.0
    max_new_tokens: int | None = None  # from 1.3.0


@dataclass(frozen=True)
class Token:
    text: str  # whole characters, so empty while one is incomplete
    id: int
    slot: int = 0  # which input of a batch it belongs to


@dataclass(frozen=True)
class Performance:
    prefill_time_ms: float
    prefill_tokens: int
    generate_time_ms: float
    generate_tokens: int
    memory_usage_mb: float


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: tuple[int, ...]
    array: NDArray[np.float32] | None  # (T, H) hidden states or (T, V) logits, in those modes
    performance: Performance | None  # only if the runtime reported the run's end
    ended: Literal["finished", "aborted", "paused"]
