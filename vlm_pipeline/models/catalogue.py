"""The models that have an alias."""

from dataclasses import dataclass

_APACHE = "Apache-2.0"
_INTERNVL = "MIT, with Qwen2.5's terms"
_Q8_BYTES = 1.0625  # for each weight
_WORKING_BYTES = 550e6  # the runtime, a tiled image and its KV cache


def memory_estimate(weight_bytes: float) -> int:
    """Return about how many bytes a model takes while it works, given the size of its files."""
    return round(1.15 * weight_bytes + _WORKING_BYTES)


@dataclass(frozen=True)
class Listing:
    repo: str
    billions: float  # of weights
    licence: str
    good_at: str
    has_run: bool = False  # in vlm's own checks, on its real weights
    stored_bytes: int = 2  # for each weight of the checkpoint

    @property
    def download_gigabytes(self) -> float:
        return self.billions * self.stored_bytes

    @property
    def memory_gigabytes(self) -> float:
        """An estimate, for the default quantisation."""
        return memory_estimate(self.billions * 1e9 * _Q8_BYTES) / 1e9


CATALOGUE = {
    "smolvlm-256m": Listing("HuggingFaceTB/SmolVLM-256M-Instruct", 0.26, _APACHE, "Speed; small boards", True),
    "smolvlm-500m": Listing("HuggingFaceTB/SmolVLM-500M-Instruct", 0.51, _APACHE, "Captions, short questions", True),
    "smolvlm2-256m": Listing("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 0.26, _APACHE, "Speed; video", True, 4),
    "smolvlm2-500m": Listing("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", 0.51, _APACHE, "Captions; video", True, 4),
    "smolvlm2-2.2b": Listing("HuggingFaceTB/SmolVLM2-2.2B-Instruct", 2.25, _APACHE, "Photos, video", stored_bytes=4),
    "granite-docling": Listing("ibm-granite/granite-docling-258M", 0.26, _APACHE, "`vlm read` only", True),
    "siglip2": Listing("google/siglip2-base-patch16-224", 0.375, _APACHE, "Search and keywords only", True, 4),
    "qwen3-vl-2b": Listing("Qwen/Qwen3-VL-2B-Instruct", 2.13, _APACHE, "Documents, JSON, boxes, languages"),
    "qwen3-vl-4b": Listing("Qwen/Qwen3-VL-4B-Instruct", 4.44, _APACHE, "Documents, JSON, boxes, languages"),
    "qwen3-vl-8b": Listing("Qwen/Qwen3-VL-8B-Instruct", 8.77, _APACHE, "Documents, JSON, boxes, languages"),
    "qwen3.5-0.8b": Listing("Qwen/Qwen3.5-0.8B", 0.87, _APACHE, "Text in images, languages"),
    "qwen3.5-2b": Listing("Qwen/Qwen3.5-2B", 2.27, _APACHE, "Documents, thinking, tools"),
    "qwen3.5-4b": Listing("Qwen/Qwen3.5-4B", 4.66, _APACHE, "Documents, thinking, tools"),
    "qwen3.5-9b": Listing("Qwen/Qwen3.5-9B", 9.65, _APACHE, "Documents, thinking, tools"),
    "qwen2.5-vl-3b": Listing("Qwen/Qwen2.5-VL-3B-Instruct", 3.75, "Qwen Research: non-commercial", "Documents, boxes"),
    "qwen2.5-vl-7b": Listing("Qwen/Qwen2.5-VL-7B-Instruct", 8.29, _APACHE, "Documents, boxes"),
    "internvl3-1b": Listing("OpenGVLab/InternVL3-1B-hf", 0.94, _INTERNVL, "Charts, text in images"),
    "internvl3-2b": Listing("OpenGVLab/InternVL3-2B-hf", 2.09, _INTERNVL, "Charts, text in images"),
    "internvl3-8b": Listing("OpenGVLab/InternVL3-8B-hf", 7.94, _INTERNVL, "Charts, text in images"),
}
ALIASES = {alias: listing.repo for alias, listing in CATALOGUE.items()}
