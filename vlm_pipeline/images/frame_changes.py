"""Tells what changed between two small frames of a video, apart from noise, light, a clock and the camera's motion."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Picture = NDArray[Any]  # A frame as `shrink` gives it, or a plane of that size.
Mask = NDArray[np.bool_]
Matrix = NDArray[np.float64]  # A 3x3 map from one picture's pixels to another's.

LONG_EDGE = 320

# Brightness is in levels from 0 to 255, and lengths are in pixels of a shrunken frame.
_MIN_CONTRAST = 14
_MAX_NOISE = 7  # A larger median difference comes from another picture, and not from a sensor.
_NOISE_REACH = 4
_EDGE_TOLERANCE = 0.2  # Compression and shaking alter a pixel by this share of the contrast around it.
_MIN_AREA = 14
_MIN_AREA_ALIGNED = 60  # Undoing the camera's motion is never exact.
_MAX_GAIN = 1.4  # Exposure control stays within this. A lamp that is switched on does not.
_MAX_OFFSET = 25
_MAX_SHADE = 10  # A cloud dims one part of the view by this much more than the rest.
_CLOCK_MARGIN = 0.2  # This share of the height, at the top and the bottom, is where cameras print the time.
_CLOCK_HEIGHT = 0.12
_STROKE_CONTRAST = 20
_MAX_INK_CHANGE = 35
_MIN_TRACKS = 12
_NEIGHBOURS = np.ones((3, 3), np.uint8)


class FrameChange(NamedTuple):
    share: float  # The part of the picture that changed.
    ticked: Mask  # The pixels in which a clock changed. They do not count.
    camera: Matrix | None = None  # It is set if the camera moved. The share is then what that does not explain.


def shrink(frame: Picture) -> Picture:
    """Reduce a frame to about `LONG_EDGE` pixels, which averages most noise away."""
    height, width = frame.shape[:2]
    factor = max(1, min(round(max(height, width) / LONG_EDGE), height, width))
    rows, columns = height // factor, width // factor
    whole_cells = frame[: rows * factor, : columns * factor]  # A whole factor is several times faster.
    return cv2.GaussianBlur(cv2.resize(whole_cells, (columns, rows), interpolation=cv2.INTER_AREA), (3, 3), 0)


def compare(before: Picture, after: Picture, unrest: Picture) -> FrameChange:
    """Measure the change between two pictures. `unrest` is how much each place keeps changing anyway."""
    changed, ticked = changed_pixels(before, after, unrest)
    share = float(changed.mean())
    if not share or not _is_widespread(changed, unrest):
        return FrameChange(share, ticked)
    camera = _camera_motion(_grey(before), _grey(after))
    if camera is None:
        return FrameChange(share, ticked)
    # What has just come into view is filled in from the later picture, so it counts as unchanged.
    aligned = cv2.warpAffine(before, camera[:2], after.shape[1::-1], after.copy(), borderMode=cv2.BORDER_TRANSPARENT)
    rest = float(changed_pixels(aligned, after, unrest, _MIN_AREA_ALIGNED)[0].mean())
    return FrameChange(rest, ticked, camera) if rest < share / 2 and _is_felt(camera) else FrameChange(share, ticked)


def changed_pixels(before: Picture, after: Picture, unrest: Picture, min_area: int = _MIN_AREA) -> tuple[Mask, Mask]:
    """Return the pixels of the patches that differ enough to be a thing, and of those that are a clock's digits."""
    difference = _difference_in_equal_light(before, after)
    noise = min(float(np.median(difference[::4, ::4])), _MAX_NOISE)
    floor = max(_MIN_CONTRAST, _NOISE_REACH * noise)
    if difference.max() <= floor:
        return np.zeros(difference.shape, bool), np.zeros(difference.shape, bool)
    edges = cv2.morphologyEx(_grey(before), cv2.MORPH_GRADIENT, _NEIGHBOURS)
    differs = difference > floor + np.float32(_EDGE_TOLERANCE) * edges + unrest
    joined = cv2.dilate(differs.astype(np.uint8), _NEIGHBOURS)
    count, numbered, boxes, _ = cv2.connectedComponentsWithStats(joined)
    labels = np.asarray(numbered, np.int32)
    is_thing = np.bincount(labels[differs], minlength=count) >= min_area
    is_clock = np.zeros(count, bool)
    for label in np.flatnonzero(is_thing):
        is_clock[label] = _is_clock(boxes[label], before, after, unrest)
    return differs & (is_thing & ~is_clock)[labels], is_clock[labels]


def local_motion(before: Picture, after: Picture) -> Picture:
    """Return how much changed near each pixel. It is zero throughout for a cut or a pan, which change most of them."""
    difference = _largest_channel(cv2.absdiff(before, after))
    if np.mean(difference > 2 * _MIN_CONTRAST) > 0.15:
        return np.zeros_like(difference)
    return cv2.dilate(cv2.threshold(difference, _MIN_CONTRAST, 0, cv2.THRESH_TOZERO)[1], _NEIGHBOURS, iterations=2)


def is_other_view(first: Picture, second: Picture) -> bool:
    """Whether two pictures have little in common, however each is lit."""
    planes = [_grey(each)[::4, ::4].astype(np.float32) for each in (first, second)]
    one, other = (plane - plane.mean() for plane in planes)
    has_content = max(one.std(), other.std()) > _MIN_CONTRAST
    return bool(has_content and np.mean(one * other) <= 0.4 * one.std() * other.std())


def colour_distance(first: Picture, second: Picture) -> float:
    """Return how far apart two pictures' colours are, from 0 to 1, wherever in the picture they lie."""
    one, other = (cv2.calcHist([each], [0, 1, 2], None, [6] * 3, [0, 256] * 3) for each in (first, second))
    return float(cv2.compareHist(one, other, cv2.HISTCMP_BHATTACHARYYA))


def displacement(camera: Matrix, picture: Picture) -> float:
    """Return how far the camera's motion takes a corner of the picture, as a share of its size."""
    height, width = picture.shape[:2]
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    return float(np.abs((camera @ corners - corners)[:2].T / (width, height)).max())


def _difference_in_equal_light(before: Picture, after: Picture) -> Picture:
    """Light scales every level, and haze or a camera's brightness setting adds to it. The better fit is undone."""
    earlier, later = (_grey(each)[::4, ::4] + np.float32(1) for each in (before, after))
    gain = float(np.clip(np.median(later / earlier), 1 / _MAX_GAIN, _MAX_GAIN))
    offset = float(np.clip(np.median(later - earlier), -_MAX_OFFSET, _MAX_OFFSET))
    is_scaled = np.abs(later - earlier * gain).mean() <= np.abs(later - earlier - offset).mean()
    relit = cv2.addWeighted(before, gain if is_scaled else 1, before, 0, 0 if is_scaled else offset)
    difference = cv2.subtract(after, relit, dtype=cv2.CV_32F)
    shade = np.clip(cv2.medianBlur(np.ascontiguousarray(difference[::12, ::12]), 5), -_MAX_SHADE, _MAX_SHADE)
    return _largest_channel(cv2.absdiff(difference, cv2.resize(shade, after.shape[1::-1])))


def _is_clock(box: NDArray[Any], before: Picture, after: Picture, unrest: Picture) -> bool:
    """Whether a patch is in line with ticking seconds, or is print that replaced print near the top or bottom."""
    left, top, width, height = box[:4]
    rows, columns = unrest.shape
    if height > _CLOCK_HEIGHT * rows + 2 or width > columns / 2:
        return False
    beside = unrest[:, max(0, left - columns // 3) : left + width + columns // 3]
    is_ticking = beside.max(axis=1) > _STROKE_CONTRAST
    if is_ticking[top + 1 : top + height - 1].all() and is_ticking.mean() < 2 * _CLOCK_HEIGHT:
        return True
    if top + height > _CLOCK_MARGIN * rows and top < (1 - _CLOCK_MARGIN) * rows:
        return False
    # New digits are thin strokes where there were thin strokes, and about as much ink. A figure is solid.
    old, new = (_grey(each[top : top + height, left : left + width]) for each in (before, after))
    return abs(old.mean() - new.mean()) < _MAX_INK_CHANGE and _has_strokes(old) and _has_strokes(new)


def _has_strokes(patch: Picture) -> bool:
    wider_than_a_stroke = np.ones((max(3, len(patch) // 2) | 1,) * 2, np.uint8)
    light, dark = (
        cv2.morphologyEx(patch, kind, wider_than_a_stroke) for kind in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
    )
    return bool(np.mean(np.maximum(light, dark) > _STROKE_CONTRAST) > 0.08)


def _camera_motion(before: Picture, after: Picture) -> Matrix | None:
    """Find the shift, turn and zoom that most corners agree on."""
    corners = cv2.goodFeaturesToTrack(before, 120, 0.01, 10)
    if corners is None or len(corners) < _MIN_TRACKS:
        return None
    # Tracking alone loses a fast pan, so it starts from the shift of the whole picture.
    shift, _ = cv2.phaseCorrelate(before.astype(np.float32), after.astype(np.float32))
    guesses = corners + np.array(shift, np.float32)
    tracked, found, _ = cv2.calcOpticalFlowPyrLK(
        before, after, corners, guesses, winSize=(15, 15), flags=cv2.OPTFLOW_USE_INITIAL_FLOW
    )
    is_found = found.ravel() == 1
    if is_found.sum() < _MIN_TRACKS:
        return None
    matrix, agrees = cv2.estimateAffinePartial2D(corners[is_found], tracked[is_found], ransacReprojThreshold=1)
    return None if matrix is None or agrees.sum() < _MIN_TRACKS else np.vstack([matrix, [0.0, 0.0, 1.0]])


def _is_widespread(changed: Mask, unrest: Picture) -> bool:
    """Whether the camera may have moved. If it has been shaking, the unrest hides most of what that changes."""
    extent = np.ptp(np.nonzero(changed), axis=1) / changed.shape
    return bool(extent.max() > 0.4 or np.mean(unrest > 0) > 0.1)


def _is_felt(camera: Matrix) -> bool:
    """Whether the camera moved enough to alter pixels, or two small things only changed far apart."""
    return bool(np.abs((camera - np.eye(3)) * [LONG_EDGE, LONG_EDGE, 1]).max() > 0.3)


def _largest_channel(picture: Picture) -> Picture:
    first, second, third = cv2.split(picture)
    return cv2.max(cv2.max(first, second), third)


def _grey(picture: Picture) -> Picture:
    return cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)
