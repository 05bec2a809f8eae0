"""Which models the store holds, and what each can do. Nothing here loads or downloads one."""

from contextlib import suppress
from dataclasses import dataclass

from vlm_pipeline.decoders.detokenizer import END_THINK
from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.engine import DEFAULT_CONTEXT
from vlm_pipeline.decoders.gguf.text.prompt import tool_format_of
from vlm_pipeline.errors import ModelError
from vlm_pipeline.messages import ToolFormat
from vlm_pipeline.models import text_tower
from vlm_pipeline.models.loading import open_decoder, stored_files
from vlm_pipeline.models.resolver import alias_of
from vlm_pipeline.models.store import checkpoints
from vlm_pipeline.models.store.combinations import apply_saved, saved_names
from vlm_pipeline.models.store.manifest import Manifest
from vlm_pipeline.options.model import ModelOptions


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What a model can do."""

    context_length: int
    has_vision: bool
    is_search_model: bool = False
    thinks: bool = False
    writes_doctags: bool = False
    tool_format: ToolFormat | None = None


def stored_names() -> list[str]:
    """Return a value of `--model` for each saved combination and each stored model."""
    names = saved_names()
    for folder in checkpoints.stored():
        with suppress(ModelError):  # `vlm list` reports damaged ones
            names.append(alias_of(Manifest.read(folder).source))
    return list(dict.fromkeys(names))


def read_card(options: ModelOptions) -> ModelCard | None:
    """Read a GGUF model's card from its header. Returns None for any other, and for one that is not downloaded."""
    files = stored_files(options)
    if not files or files[0].suffix.lower() == ".rkllm":
        return None
    file = open_decoder(files[0])
    if file.architecture == text_tower.ARCHITECTURE:
        return ModelCard(context_length=text_tower.context_of(file), has_vision=True, is_search_model=True)
    tokens = file.metadata.get("tokenizer.ggml.tokens", ())
    return ModelCard(
        context_length=apply_saved(options).max_context_len or min(DecoderConfig.of(file).context, DEFAULT_CONTEXT),
        has_vision=len(files) > 1,
        thinks=END_THINK in tokens,
        writes_doctags="<doctag>" in tokens,
        tool_format=tool_format_of(str(file.metadata.get("tokenizer.chat_template") or "")),
    )
