"""Finds the lines of print in a picture, with PP-OCR's detector (Differentiable Binarization)."""

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.sessions import Session, runtime_errors

Corners = NDArray[np.float32]  # 4x2, clockwise; the first side is a long one

# The publisher's settings. Its pictures are BGR, and the means apply in that order.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
PIXEL_THRESHOLD, LINE_THRESHOLD, UNCLIP_RATIO = 0.2, 0.45, 1.4
STRIDE = 32
MIN_SIDE = 3


class Detector:
    """The detection graph, with what comes before and after it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._input = session.get_inputs()[0].name

    def find(self, rgb: Rgb, scale: float) -> list[Corners]:
        """The lines' rectangles in the picture's pixels, searched for at `scale` times its size."""
        height, width = rgb.shape[:2]
        size = [max(round(side * scale / STRIDE), 1) * STRIDE for side in (width, height)]
        resized = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
        to_picture = np.float32([width / size[0], height / size[1]])
        return [corners * to_picture for corners in _rectangles(self.probabilities(resized))]

    def probabilities(self, rgb: Rgb) -> NDArray[np.float32]:
        """For each pixel, how likely it is to lie in the core of a line. The sides are multiples of `STRIDE`."""
        planes = ((rgb[:, :, ::-1] / np.float32(255) - MEAN) / DEVIATION).transpose(2, 0, 1)
        with runtime_errors("looking for print"):
            return np.asarray(self._session.run(None, {self._input: np.ascontiguousarray(planes[None])})[0][0, 0])


def _rectangles(probabilities: NDArray[np.float32]) -> list[Corners]:
    mask = (probabilities > PIXEL_THRESHOLD).astype(np.uint8)
    found = []
    for outline in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        left, top, width, height = cv2.boundingRect(outline)
        inside = np.zeros((height, width), np.uint8)
        cv2.fillPoly(inside, [outline], 1, offset=(-left, -top))
        if cv2.mean(probabilities[top : top + height, left : left + width], inside)[0] < LINE_THRESHOLD:
            continue
        centre, (length, thickness), angle = cv2.minAreaRect(outline)
        if min(length, thickness) < MIN_SIDE:
            continue
        if length < thickness:
            length, thickness, angle = thickness, length, angle + 90
        margin = UNCLIP_RATIO * length * thickness / (2 * (length + thickness))
        turn = np.radians((angle + 90) % 180 - 90)
        along = np.array([np.cos(turn), np.sin(turn)]) * (length / 2 + margin)
        across = np.array([-np.sin(turn), np.cos(turn)]) * (thickness / 2 + margin)
        corners = np.add(centre, 0.5) + np.array([-along - across, along - across, along + across, across - along])
        found.append(corners.astype(np.float32))
    return found
