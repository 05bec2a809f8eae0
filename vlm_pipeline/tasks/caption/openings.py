"""The pattern that keeps filler from the start of a sentence, and leaves every other opening to the model."""

from collections.abc import Collection

# The first five are barred even as the start of a longer word. A model that wanted "In this image" would otherwise
# write "In", find the rest barred, and make it "Inside".
FILLER_OPENINGS = (
    *("In", "There", "This", "These", "Here"),
    *("I ", "It ", "We ", "Yes", "Answer", "Unanswerable", "Alt ", "Caption", "Image", "Picture ", "Photo "),
    *("The image", "The picture", "The photo", "The main", "The scene"),
)
# A full stop ends the sentence, unless it is in a quotation, a number, an initial or a title.
_REST = r'(?:[^.\n]|"[^"\n]*"|[0-9]\.[0-9]|(?:[ .][A-Z]| Mr| Mrs| Ms| Dr| St| Mt| No| vs| oz)\.)+\.?'


def _avoiding(openings: Collection[str], allowed: str) -> str:
    """Return a pattern for the characters up to the first that sets a text apart from all these openings.

    The decoder's patterns have no lookahead. `allowed` is a character class, of which the first character must be.
    """
    firsts = sorted({opening[0] for opening in openings})
    branches = [f"[{allowed}&&[^{''.join(firsts)}]]"]
    for first in firsts:
        rests = [opening[1:] for opening in openings if opening[0] == first]
        if all(rests):
            branches.append(first + _avoiding(rests, r"[^.\n]"))
    return f"(?:{'|'.join(branches)})"


_OPENING = _avoiding(FILLER_OPENINGS, "[A-Z]")
SENTENCE = _OPENING + _REST
# Beam search drops a start that leads nowhere, so it may also try words such as "Indian", "Insects" and "Interior".
# Not "Inside" or "Inthis", though, after which the filler would go on as before.
SEARCHED_SENTENCE = f"(?:{_OPENING}|In(?:[cdkv]|f[al]|s[et]|t[er])){_REST}"
PARAGRAPH = _OPENING + "(?s:.+)"
