"""The reader's numbers beside RapidOCR's, on the same weights."""

import numpy as np
import pytest

import vlm_pipeline as vp
from tests.ocr.pictures import LINES, drawn, pixels, texts
from tests.ocr.weights import stored_reader_folder
from vlm_pipeline.ocr.loading import open_reader
from vlm_pipeline.ocr.recognition import PADDING

pytestmark = pytest.mark.full
# RapidOCR has defaults of its own. These are the publisher's, from the detector's inference.yml.
PUBLISHED = {
    "Det.mean": [0.485, 0.456, 0.406],
    "Det.std": [0.229, 0.224, 0.225],
    "Det.thresh": 0.2,
    "Det.box_thresh": 0.45,
    "Det.unclip_ratio": 1.4,
    "Det.use_dilation": False,
    "Det.limit_side_len": 32,
    "Global.use_cls": False,
    "Global.log_level": "error",
}


@pytest.fixture(scope="module")
def oracle():
    from rapidocr import RapidOCR

    engine = RapidOCR(params=PUBLISHED)
    engine(pixels(drawn()))  # It loads its graphs on first use.
    return engine


@pytest.fixture(scope="module")
def reader():
    return open_reader(stored_reader_folder(), 1, quantised=False)


def bgr(rgb):
    return np.ascontiguousarray(rgb[:, :, ::-1])


def test_detection_gives_the_same_probabilities_and_boxes(oracle, reader):
    rgb = pixels(drawn(size=(384, 160), ink="darkred", paper="lightblue"))
    expected = oracle.text_det.session(oracle.text_det.get_preprocess()(bgr(rgb)))[0, 0]
    assert np.abs(reader.detector.probabilities(rgb) - expected).max() < 1e-3
    boxes = [core.ribbon(0).quad() for core in reader.detector.find(rgb, 1)]
    assert np.abs(boxes - oracle.text_det(bgr(rgb)).boxes).mean() < 1.5  # It rounds them, and may tilt one a little.


def test_recognition_gives_the_same_probabilities(oracle, reader):
    strip = pixels(drawn(LINES[:1], (400, 48), font_size=32, corner=(8, 4), ink="darkred", paper="lightblue"))
    expected = oracle.text_rec.session(oracle.text_rec.resize_norm_img(bgr(strip), (400.5 + PADDING) / 48)[None])[0]
    assert np.abs(reader.recogniser.probabilities(strip) - expected).max() < 1e-3


def test_the_sample_receipt_has_the_same_words(oracle, loaded_text_reader, samples):
    def words(text):
        return sorted(word for word in text.split() if word.strip("-"))

    rgb = vp.read_image(samples / "receipt.png")
    assert words(" ".join(texts(loaded_text_reader.read(rgb)))) == words(" ".join(oracle(bgr(rgb)).txts))
