"""How the rows of a photographed page fan out and bend, so that the words of one row can be given one baseline."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]

MIN_LINES = 8
MIN_GAIN = 0.6  # The fit must leave no more than this share of the lines' slopes unexplained.
DAMPING = 1e-3


def sag(starts: Points, ends: Points, places: Sequence[tuple[float, float]]) -> list[float]:
    """How far each place lies below where its row crosses the middle of the page. Lines run from `starts` to `ends`.

    The lines' slopes are fitted as a smooth function of the place, which is then followed to the middle.
    """
    lengths = (ends - starts)[:, 0] if len(starts) else np.empty(0)
    if len(lengths) < MIN_LINES:
        return [0.0] * len(places)
    corners = np.concatenate([starts, ends])
    centre, scale = (corners.min(axis=0) + corners.max(axis=0)) / 2, np.ptp(corners, axis=0).max() / 2
    slopes = (ends - starts)[:, 1] / lengths
    terms = _terms(((starts + ends) / 2 - centre) / scale)
    weights = trust = lengths / lengths.sum()
    for _ in range(4):  # Lines that disagree, such as handwriting, count for less each time.
        weighted = terms.T * weights / weights.sum()
        factors = np.linalg.solve(weighted @ terms + DAMPING * np.eye(terms.shape[1]), weighted @ slopes)
        errors = abs(terms @ factors - slopes)
        weights = trust / (1 + (errors / (2 * np.median(errors) + 1e-3)) ** 2)
    if trust @ errors >= MIN_GAIN * (trust @ abs(slopes)):
        return [0.0] * len(places)
    points = (np.array(places) - centre) / scale
    halfway = points * (0.5, 1)
    return list(map(float, _terms(halfway) @ factors * points[:, 0] * scale))


def _terms(points: Points) -> Points:
    x, y = points.T
    return np.stack([np.ones_like(x), x, y, x * y, y * y], axis=1)
