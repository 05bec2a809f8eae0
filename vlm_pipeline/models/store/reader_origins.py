"""What the stored text reader is made from: its publisher's repositories, or a folder of the user's."""

import hashlib
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import onnx
import yaml
from google.protobuf.message import DecodeError

from vlm_pipeline.errors import ModelError, VlmError
from vlm_pipeline.ocr.recognition import LINE_HEIGHT
from vlm_pipeline.runtime.progress import Progress

GRAPH, SETTINGS = "inference.onnx", "inference.yml"
MAX_GRAPHS, MAX_GRAPH_BYTES = 16, 500_000_000  # A folder with more than this was named by mistake.
HOW_TO_GET = "To get it, run `vlm pull pp-ocr` where the hub can be reached, or `vlm pull pp-ocr --from FOLDER`."
LAYOUTS = (
    f"It needs PP-OCRv6's detection and recognition graphs: each as {GRAPH} with its {SETTINGS} in a subfolder, "
    "or as .onnx files that hold their own dictionary."
)


@dataclass(frozen=True)
class Pin:
    """A graph on the hub."""

    repo: str
    revision: str
    sha256: str


PINS = (
    Pin(
        "PaddlePaddle/PP-OCRv6_small_det_onnx",
        "28fe5895c24fd108c19eb3e8479f4ab385fbfc62",
        "d73e0058b7a8086bbd57f3d10b8bcd4ff95363f67e06e2762b5e814fe9c9410e",
    ),
    Pin(
        "PaddlePaddle/PP-OCRv6_small_rec_onnx",
        "b8f84f0b80c529de40b4fbb3544b84fa7233a513",
        "5435fd747c9e0efe15a96d0b378d5bd157e9492ed8fd80edf08f30d02fa24634",
    ),
)


@dataclass(frozen=True)
class ReaderOriginal:
    """The reader's files as they were published."""

    source: str
    detection: Path
    recognition: Path
    characters: list[str]


def from_hub(progress: Progress) -> ReaderOriginal:
    """Download the pinned revisions, and check the graphs against the pinned hashes."""
    graphs = []
    for pin in PINS:
        graph = _download(pin, progress) / GRAPH
        if not graph.is_file() or hashlib.sha256(graph.read_bytes()).hexdigest() != pin.sha256:
            raise VlmError(f"{GRAPH} of {pin.repo} is not the file that its publisher released. {HOW_TO_GET}")
        graphs.append(graph)
    detection, recognition = graphs
    source = " ".join(f"{pin.repo}@{pin.revision}" for pin in PINS)
    return ReaderOriginal(source, detection, recognition, _characters(recognition, _load(recognition)))


def from_folder(folder: Path) -> ReaderOriginal:
    """Find the two graphs in a folder or its subfolders. They are told by their shapes, not by their names."""
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder. {LAYOUTS}")
    paths = chain(folder.glob("*.onnx"), folder.glob("*/*.onnx"), folder.glob("*/snapshots/*/*.onnx"))
    found: dict[str, list[Path]] = {"detection": [], "recognition": []}
    for path in sorted(islice(paths, MAX_GRAPHS)):
        if role := _role(path):
            found[role].append(path)
    for role, graphs in found.items():
        if not graphs:
            raise ModelError(f"{folder} has no {role} graph. {LAYOUTS}")
        if len(graphs) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in graphs)
            raise ModelError(f"{folder} has several {role} graphs: {names}. Name a folder that has only one.")
    [detection], [recognition] = found.values()
    return ReaderOriginal(str(folder.resolve()), detection, recognition, _characters(recognition, _load(recognition)))


def _download(pin: Pin, progress: Progress) -> Path:
    """The hub's usual remedies are about a model's name, which the user has not chosen here."""
    from vlm_pipeline.models.store import hub

    try:
        return hub.Repository(pin.repo, pin.revision).download([GRAPH, SETTINGS], progress)
    except ModelError as error:
        raise VlmError(f"huggingface.co, or its mirror, does not give {pin.repo}. {HOW_TO_GET}") from error
    except VlmError as error:
        cause = f"Cannot download {pin.repo}: there is no connection." if "model" in error.options else error.template
        raise VlmError(f"{cause} {HOW_TO_GET}") from error


def _load(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise ModelError(f"{path} cannot be read as an ONNX graph. Copy or download it again.") from error


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    """A size that varies is 0."""
    return [max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim]


def _role(path: Path) -> str | None:
    if not path.is_file() or path.stat().st_size > MAX_GRAPH_BYTES:
        return None
    graph = _load(path).graph
    if not graph.input or len(graph.output) != 1:
        return None
    match _shape(graph.input[0]), _shape(graph.output[0]):
        case [_, 3, 0, 0], [_, 0 | 1, _, _]:
            return "detection"
        case [_, 3, height, 0], [_, _, _] if height in (0, LINE_HEIGHT):
            return "recognition"
    return None


def _characters(path: Path, model: onnx.ModelProto) -> list[str]:
    settings = path.with_name(SETTINGS)
    own = next((entry.value for entry in model.metadata_props if entry.key == "character"), "")
    if own:
        characters = own.removesuffix("\n").split("\n")
    else:
        try:
            # This loader leaves every value a string, where others would make numbers of the digits.
            characters = list(yaml.load(settings.read_bytes(), yaml.BaseLoader)["PostProcess"]["character_dict"])
        except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
            raise ModelError(f"{path} has no dictionary. Put the publisher's {SETTINGS} beside it.") from error
    classes = _shape(model.graph.output[0])[-1]
    if classes not in (0, len(characters) + 2):  # The graph adds a blank and a space.
        raise ModelError(
            f"{path} reads {classes - 2} characters, but its dictionary has {len(characters)}. "
            f"Put the {SETTINGS} that was published with it beside it."
        )
    return characters
