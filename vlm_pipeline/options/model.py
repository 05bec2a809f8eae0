"""Which model is loaded, and where it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.options.rockchip import RockchipOptions

Quant = Literal["q8_0", "q4_0", "f16", "bf16", "f32"]
Precision = Literal["int8", "fp16", "fp32"]
Device = Literal["auto", "cpu", "cuda", "vulkan"]

EXPORTED_SUFFIXES = (".onnx", ".rknn")
ENCODER_OPTIONS = ("precision", "merge_blank", "encoder_threads", "encoder_provider")
PLACEMENT = ("batch_size", "threads", "encoder_threads", "device", "encoder_provider", "gpu_layers", "gpu_memory")
SEARCH_MODEL, READING_MODEL = "siglip2", "granite-docling"
DEFAULT_MODEL = "smolvlm-500m"


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    model: str = option(DEFAULT_MODEL, "Alias, hub id, folder, .gguf or .rkllm file.", flags=("--model", "-m"))
    quant: Quant | None = option(None, "Decoder weights of a converted checkpoint. Default: q8_0, or the one pulled.")
    vision_encoder: Path | None = option(None, "An mmproj .gguf, .onnx or .rknn encoder.")
    precision: Precision | None = option(None, "Arithmetic of the encoder. Default: int8, or fp16 on a GPU.")
    merge_blank: bool = option(False, "Encode blank areas at a quarter of the cost. For SmolVLM.")
    max_context_len: int | None = option(
        None, "Tokens of prompt and answer together. Default: the model's, up to 8192.", low=16
    )
    batch_size: int | None = option(None, "Sequences decoded together. Default: 16.", low=1, high=256)
    threads: int | None = option(None, "CPU threads. Default: one per fast core.", low=1, high=1024)
    encoder_threads: int | None = option(None, "CPU threads of the encoder alone.", low=1, high=1024)
    device: Device = option("auto", "Where the encoder and decoder run.")
    encoder_provider: str | None = option(None, "A device or ONNX Runtime provider for the encoder alone.")
    gpu_layers: int | None = option(None, "Decoder layers on the GPU. Default: as many as fit.", low=0)
    gpu_memory: float | None = option(None, "GiB of GPU memory for the decoder. Default: what is free.", low=0)
    lora: Path | None = option(None, "A LoRA adapter for the decoder.")
    lora_scale: float = option(1.0, "Strength of the adapter.")
    rockchip: RockchipOptions = RockchipOptions()

    def for_another(self, model: str) -> "ModelOptions":
        """Return the options of another model that runs beside this one. Only those about the machine carry over."""
        return ModelOptions(model=model, **{name: getattr(self, name) for name in PLACEMENT})

    def for_search(self, model: str = SEARCH_MODEL) -> "ModelOptions":
        """Return the options of a search model that runs beside this one."""
        return ModelOptions(model=model, threads=self.threads, device=self.device)
