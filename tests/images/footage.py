"""Small videos in which it is known what happens when."""

import cv2
import numpy as np

WIDTH, HEIGHT = 320, 180


def view(seed, width=WIDTH, height=HEIGHT):
    """A picture of coloured blocks."""
    random = np.random.default_rng(seed)
    picture = cv2.resize(random.integers(70, 200, (4, 6, 3), np.uint8), (width, height))
    for _ in range(width // 8):
        left, top, across, down = random.integers(0, (width, height, height // 5, height // 5)).tolist()
        cv2.rectangle(picture, (left, top, across, down), random.integers(70, 220, 3).tolist(), -1)
    return picture


def with_figure(picture, left, top=100, height=14):
    return cv2.rectangle(picture.copy(), (int(left), top, height // 3 + 1, height), (20, 20, 40), -1)


def with_clock(picture, seconds, place=(6, 14)):
    """It passes the full hour after 13 seconds."""
    minutes, seconds = divmod(int(seconds) + 3587, 60)
    text = f"{9 + minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return cv2.putText(picture.copy(), text, place, cv2.FONT_HERSHEY_SIMPLEX, len(picture) / 400, (255, 255, 255), 2)


def with_noise(picture, deviation=6):
    return cv2.add(picture, cv2.randn(np.empty(picture.shape, np.int16), (0,) * 3, (deviation,) * 3), dtype=cv2.CV_8U)


def record(path, seconds, picture_at, rate=2, codec="mp4v"):
    cv2.setRNGSeed(0)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, picture_at(0).shape[1::-1])
    for number in range(round(seconds * rate)):
        writer.write(np.ascontiguousarray(picture_at(number / rate)))
    writer.release()
    return path


def slides(path, count=3, seconds=2):
    views = [view(seed) for seed in range(count)]
    return record(path, count * seconds, lambda at: views[int(at / seconds)])
