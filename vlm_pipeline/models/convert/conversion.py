"""A checkpoint to the files of a stored model."""

from functools import partial
from pathlib import Path

from vlm_pipeline.errors import ModelError
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.decoder import ARCHITECTURES, decoder_contents, text_config
from vlm_pipeline.models.convert.tensors import write_gguf
from vlm_pipeline.models.convert.vocabulary import OTHER_ROUTE
from vlm_pipeline.models.families import FAMILIES
from vlm_pipeline.models.families.siglip import Siglip
from vlm_pipeline.models.store.manifest import DECODER, MMPROJ
from vlm_pipeline.options.model import Quant
from vlm_pipeline.runtime.progress import Progress


def check_supported(config: dict[str, object], name: str) -> None:
    supported = sorted({*(kind for family in FAMILIES for kind in family.model_types), *ARCHITECTURES})
    if config.get("model_type") not in supported:
        raise ModelError(
            f"{name} is a {config.get('model_type')!r} model, which is not supported. "
            f"Use one of: {', '.join(supported)}."
        )


def convert(source: Path, target: Path, quant: Quant, progress: Progress) -> None:
    checkpoint = Checkpoint(source)
    check_supported(checkpoint.config, str(source))
    family = next((each for each in FAMILIES if checkpoint.model_type in each.model_types), None)
    if family is not Siglip:
        check_supported({"model_type": "llama"} | text_config(checkpoint), f"The decoder of {source}")
    try:
        decoder = Siglip.convert_text(checkpoint) if family is Siglip else decoder_contents(checkpoint, quant)
        encoder = family.convert(checkpoint) if family else None
    except ModelError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(
            f"vlm cannot convert {source}: its files are not laid out as the converter expects ({error!r}). "
            f"{OTHER_ROUTE}"
        ) from error
    write_gguf(target / DECODER, checkpoint, decoder, partial(progress, "Converting the decoder"))
    if encoder:
        write_gguf(target / MMPROJ, checkpoint, encoder, partial(progress, "Converting the encoder"))
