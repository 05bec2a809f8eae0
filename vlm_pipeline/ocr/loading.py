"""Opens the text reader from a folder of its files, and proves that it reads."""

import json
from collections.abc import Iterator
from pathlib import Path

import onnxruntime as ort

from vlm_pipeline import __version__
from vlm_pipeline.errors import ModelError, VlmError, log
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.kernels.library import Kernels, own_kernels, source_digest
from vlm_pipeline.ocr.detection import Detector
from vlm_pipeline.ocr.files import CHARACTERS, DETECTION, RECOGNITION
from vlm_pipeline.ocr.reader import TextReader
from vlm_pipeline.ocr.recognition import LINE_HEIGHT, Recogniser, as_planes
from vlm_pipeline.runtime.cores import core_count
from vlm_pipeline.runtime.sessions import OperatorLibrary, Session, open_session, return_free_memory
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.cache import derived, derived_root, digest

GRAPH_VERSION = 1  # Raise it when the 8-bit graph changes, so that cached ones are rebuilt.
# A line of the sample receipt. The space is the dictionary's last entry, so reading it proves the dictionary's length.
CHECK_PLACE, CHECK_TEXT = (slice(250, 286), slice(20, 276)), "Receipt #20871"
CALIBRATION_IMAGES, CALIBRATION_LINES = ("receipt.png", "chart.png", "text.png"), 4


def open_reader(folder: Path, threads: int | None = None, *, quantised: bool = True) -> TextReader:
    """The reader whose files are in `folder`, once it has read a sample line correctly.

    Where vlm has kernels for this processor, the recogniser runs in 8 bits unless `quantised` is false.
    """
    threads = threads or core_count()
    characters = json.loads((folder / CHARACTERS).read_bytes())
    detector = Detector(open_session(folder / DETECTION, threads=threads, optimise=True))

    def reader_of(graph: Path, operators: OperatorLibrary | None = None) -> TextReader:
        # A line is too small to share among threads, so each thread reads lines of its own.
        session = open_session(graph, threads=1, optimise=True, operators=operators)
        return _checked(detector, session, characters, threads)

    kernels = own_kernels() if quantised else None
    if kernels and kernels.library:

        def build(draft: Path) -> None:
            """It leaves only the reason if the graph cannot be rewritten, so that this is tried only once."""
            try:
                _quantise(folder / RECOGNITION, draft / RECOGNITION, detector, kernels)
                reader_of(draft / RECOGNITION, kernels.library)
            except Exception as error:  # A graph of an unforeseen shape can fail in any way.
                if isinstance(error, OSError):
                    raise
                (draft / RECOGNITION).unlink(missing_ok=True)
                (draft / "failure.txt").write_text(repr(error), encoding="utf-8")
            return_free_memory()

        name = f"recognition-int8{'-saturating' if kernels.saturates else ''}"
        key = digest(GRAPH_VERSION, __version__, ort.__version__, source_digest())
        try:
            graph = derived(derived_root(folder / RECOGNITION) / name, key, build) / RECOGNITION
            if graph.is_file():
                return reader_of(graph, kernels.library)
        except VlmError as error:
            log.info("The text reader stays in float32: %s", error)
    return reader_of(folder / RECOGNITION)


def _checked(detector: Detector, session: Session, characters: list[str], threads: int) -> TextReader:
    """Wrong weights or a dictionary that is off by one raise nothing, and only misread."""
    picture = read_image(SAMPLES / "receipt.png")[CHECK_PLACE]
    try:
        reader = TextReader(detector, Recogniser(session, characters), threads)
        quads = [core.ribbon(0).quad() for core in reader.detector.find(picture, 1) if core.is_long]
        text = " ".join(line.text for line in reader.read_lines(picture, quads) if line)
    except (LookupError, ValueError) as error:
        raise ModelError("The text reader's graphs and dictionary do not belong together.") from error
    if text != CHECK_TEXT:
        raise ModelError(f"The text reader failed its self-check: it read {CHECK_TEXT!r} as {text!r}.")
    return reader


def _quantise(source: Path, target: Path, detector: Detector, kernels: Kernels) -> None:
    from vlm_pipeline.ocr.quantising import quantise  # It is slow to import, and is needed only once.

    samples = [planes for name in CALIBRATION_IMAGES for planes in _lines(read_image(SAMPLES / name), detector)]
    quantise(source, target, samples, saturates=kernels.saturates)


def _lines(rgb: Rgb, detector: Detector) -> Iterator[Floats]:
    """The recogniser's inputs for the picture's longest lines. The last of them is made light on dark."""
    cores = sorted(detector.find(rgb, 0.7), key=lambda core: -core.length)[:CALIBRATION_LINES]
    for core in cores:
        ribbon = core.ribbon(core.direction)
        strip = ribbon.cut(rgb, round(LINE_HEIGHT * ribbon.aspect), LINE_HEIGHT)
        yield as_planes(255 - strip if core is cores[-1] else strip)
