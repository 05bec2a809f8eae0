"""The options of reading."""

from dataclasses import dataclass

from vlm_pipeline.options.fields import Options, option


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    pages: str | None = option(None, "Pages of each PDF or multi-page TIFF, such as 1-3,5. Default: all.", also=int)
    text_layer: bool = option(True, "Use a PDF's own text, where it matches the page.")
    prompt: str | None = option(None, "What to ask a model that writes Markdown, in place of vlm's own words.")
