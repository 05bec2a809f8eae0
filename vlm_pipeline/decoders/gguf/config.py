"""A decoder's hyperparameters, from its file."""

from dataclasses import dataclass

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile

MAX_SIZE = 1 << 24


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    context: int
    epsilon: float
    deepstack: int  # how many first layers get further image features added to their output

    @property
    def row_width(self) -> int:
        """The width of an image's embedding rows."""
        return self.width * (1 + self.deepstack)

    @classmethod
    def of(cls, file: GgufFile) -> "DecoderConfig":
        if size(file, "expert_count", 0, least=0):
            raise ModelError(f"{file.path} is a mixture of experts, which is not supported. Use a dense model.")
        width, heads = size(file, "embedding_length"), size(file, "attention.head_count")
        head_size = size(file, "attention.key_length", width // heads)
        config = cls(
            # Multi-token prediction layers only serve speculation.
            layers=size(file, "block_count") - size(file, "nextn_predict_layers", 0, least=0),
            width=width,
            heads=heads,
            kv_heads=size(file, "attention.head_count_kv", heads),
            head_size=head_size,
            rotary_size=size(file, "rope.dimension_count", head_size),
            context=size(file, "context_length"),
            epsilon=float(file.get(f"{file.architecture}.attention.layer_norm_rms_epsilon", float)),
            deepstack=size(file, "n_deepstack_layers", 0, least=0),
        )
        if not 0 < config.layers >= config.deepstack or not 0 <= config.epsilon < 1:
            raise ModelError(
                f"{file.path} has {config.layers} layers, {config.deepstack} deepstack layers and an epsilon of "
                f"{config.epsilon}, which is absurd. Download or convert it again."
            )
        if heads % config.kv_heads or head_size % 16 or config.rotary_size % 16 or config.rotary_size > head_size:
            raise ModelError(
                f"{file.path} has attention that cannot be run: {heads} heads on {config.kv_heads}, of size "
                f"{head_size}, {config.rotary_size} rotated. Use a model whose head sizes are multiples of 16."
            )
        file.tensor(f"blk.{config.layers - 1}.attn_norm.weight", width)  # before anything is sized by these counts
        return config


def size(file: GgufFile, key: str, default: int | None = None, least: int = 1) -> int:
    key = f"{file.architecture}.{key}"
    value: int = file.get(key, int, ... if default is None else default)
    if not least <= value <= MAX_SIZE:
        raise ModelError(f"{file.path}: {key} is {value}, which is absurd. Download or convert it again.")
    return value
