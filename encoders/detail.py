"""How much resolution an image needs, for `--detail auto`.

Models recognise objects and scenes from one small view, so only text earns more. Amounts of text are the
lengths of its lines in line heights, which is about two thirds of the number of letters.
"""

import math

import numpy as np

from vlm_pipeline.images import Rgb

ONE_VIEW, MAX_EDGE = 512, 2048

# Height of a word's ink, in pixels, from which SmolVLM reads it reliably.
READABLE_HEIGHT = 11
# This share of the text may stay smaller: footnotes, and words with no tall letter.
SMALL_PRINT_SHARE = 0.3
# However large its letters, a model loses its place in more text than this for each view.
TEXT_PER_VIEW = 100

# Less than a short word is chance.
MIN_TEXT = 2.5
# From about a sentence on, the text is what the image is for. Less is a sign or a label in a scene.
DOCUMENT_TEXT = 30
# A small document is enlarged this far: it gains no detail, but its text is spread over more tokens.
MAX_ENLARGED_EDGE = 1024
# A sign may be incidental, so it gets less: an image only a little larger than a view stays one view.
MAX_SIGN_EDGE, MAX_SIGN_SCALE = 1536, 0.8


def needed_edge(rgb: Rgb) -> int:
    """Pixels along the longer side at which the image's content can be read."""
    from vlm_pipeline.encoders.text_lines import find_lines  # loads OpenCV, which other detail levels do without

    lines = find_lines(rgb)
    amount = sum(line.length for line in lines)
    if amount < MIN_TEXT:
        return ONE_VIEW
    heights, lengths = zip(*lines, strict=True)
    legible = READABLE_HEIGHT / float(np.quantile(heights, SMALL_PRINT_SHARE, weights=lengths, method="inverted_cdf"))
    native = max(rgb.shape[:2])
    if amount >= DOCUMENT_TEXT:
        uncrowded = ONE_VIEW * math.sqrt(amount / TEXT_PER_VIEW)
        edge = min(max(legible, uncrowded), max(native, MAX_ENLARGED_EDGE), MAX_EDGE)
    elif legible > 2 * MAX_SIGN_EDGE:  # tiles would not make it readable
        edge = ONE_VIEW
    else:
        edge = min(legible, MAX_SIGN_SCALE * native, MAX_SIGN_EDGE)
    return max(round(edge), ONE_VIEW)
