"""Ready-made prompts for captions, and the tidying of their answers."""

import re

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import VlmError

STYLES = {
    "short": "Describe this image in one short sentence.",
    "detailed": "Describe this image in detail.",
    "alt-text": "Write a one-sentence alt text for this image.",
    "tags": "List the objects in this image, separated by commas.",
}
_ONE_SENTENCE = ("short", "alt-text")

# A full stop after a lone letter, a title or a list's number does not end a sentence,
# and nor does a mark that the sentence runs on from, as in "12 oz. can" and "No. 5".
_SENTENCE_END = re.compile(
    r"""(?:(?<!\b[A-Za-z])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs))(?<!\bMrs)(?<!^\d)(?<!^\d\d)\.|[!?])["'”’)*]*(?=\s|\Z)"""
    r"(?! +[a-z])(?!(?<=\b[Nn]o\.) +\d)|[。！？]",
    re.MULTILINE,
)
_TAG_BREAK = re.compile(r"[,;\n，、]|\.(?=\s|\Z)")
_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+", re.MULTILINE)


def finish_caption(answer: Answer, style: str | None) -> str:
    """The answer without the sentence or tag that the token limit cut. `None` is the style of a custom prompt."""
    text, is_cut = answer.text.strip(), answer.finish_reason != "stop"
    caption = _tags(text, is_cut) if style == "tags" else _sentences(text, is_cut, style in _ONE_SENTENCE)
    if not any(character.isalnum() for character in caption):
        raise VlmError(
            "The model gave an empty caption. Try another [[style]] or [[prompt]], or more [[max_new_tokens]]."
        )
    return caption


def _sentences(text: str, is_cut: bool, only_first: bool) -> str:
    ends = [found.end() for found in _SENTENCE_END.finditer(text)]
    if is_cut and re.search(r"\d\.\Z", text):  # perhaps half of 3.50
        ends = [end for end in ends if end < len(text)]
    if ends and (only_first or is_cut):
        return text[: ends[0 if only_first else -1]]
    # Not even one sentence fitted, so keep its whole words.
    return text.rsplit(maxsplit=1)[0].rstrip(",;:") if is_cut and text else text


def _tags(text: str, is_cut: bool) -> str:
    pieces = _TAG_BREAK.split(_BULLET.sub("", text))
    whole = pieces[:-1] if is_cut and len(pieces) > 1 else pieces
    tags = (" ".join(piece.lower().split()).removeprefix("and ") for piece in whole)
    return ", ".join(dict.fromkeys(filter(None, tags)))
