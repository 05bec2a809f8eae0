"""What the decoder must be told about a model, because the runtime cannot say."""

from dataclasses import dataclass, field

from vlm_pipeline.decoders.rkllm.values import Markers
from vlm_pipeline.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Template:
    """A family's chat markup, in the pieces that the runtime takes."""

    system: str  # with {} for the text
    prefix: str
    postfix: str
    next_turn: str  # with {} for an earlier answer; goes between two of the user's texts
    default_system: str = ""
    thinking: tuple[str, str] | None = None  # what follows the postfix with thinking off, and on
    required: bool = False  # the runtime cannot parse the template stored in the model

    def parts(self, system: str, think: bool) -> tuple[str, str, str]:
        """The arguments of `rkllm_set_chat_template`."""
        system = system or self.default_system
        opening = self.thinking[think] if self.thinking else ""
        return self.system.format(system) if system else "", self.prefix, self.postfix + opening


@dataclass(frozen=True, kw_only=True)
class Profile:
    markers: Markers = field(default_factory=Markers)
    template: Template | None = None
    widths: tuple[int, ...] = ()  # the hidden sizes that the model may have; empty if nothing is known
    outputs: int = 1  # encoder outputs that are joined in each row of an image
    one_image_before_1_3: bool = False

    def check_width(self, found: int, outputs: int) -> None:
        """The runtime takes no buffer length, so it would read past the end of narrower rows."""
        if not self.widths:
            raise ModelError(
                "The RKLLM runtime crashes on embeddings of the wrong width, and this model's is not known. "
                "Give its hidden size with [[embedding_width]]."
            )
        if found not in (width * outputs for width in self.widths):
            joined = f"{outputs} joined outputs of " if outputs > 1 else ""
            raise ModelError(
                f"The embeddings are {found} wide but the decoder takes {joined}"
                f"{' or '.join(map(str, self.widths))}. Use an encoder exported from the same model, "
                "or correct [[family]] and [[embedding_width]]."
            )
