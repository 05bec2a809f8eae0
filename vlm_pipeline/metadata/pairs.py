"""Whether a RAW file and a JPEG of the same name are one photo. Cameras reuse their file names."""

from vlm_pipeline.metadata.reading import Shot, read_shot

_SECONDS_APART = 2  # a camera may stamp each file as it writes it


def is_pair(first: str, second: str) -> bool:
    """Whether the two files say the same of their camera and their time."""
    shots = read_shot(first), read_shot(second)
    say_as_much = len({(bool(shot.camera), bool(shot.time)) for shot in shots}) == 1
    return say_as_much and not _contradict(*shots)


def are_unrelated(first: str, second: str) -> bool:
    """Whether the two files are known to come from different cameras or times."""
    return _contradict(read_shot(first), read_shot(second))


def _contradict(first: Shot, second: Shot) -> bool:
    if first.camera and second.camera and first.camera != second.camera:
        return True
    return bool(first.time and second.time and abs((first.time - second.time).total_seconds()) > _SECONDS_APART)
