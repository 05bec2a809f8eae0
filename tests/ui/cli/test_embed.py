import numpy as np

from tests.ui.server.serving import BLUE, RED, picture


def test_every_page_of_a_document_is_embedded(run_vlm, vlm_home, tmp_path):
    document, saved = tmp_path / "two.tif", tmp_path / "rows.npy"
    document.write_bytes(picture(RED, BLUE, format="TIFF"))
    done = run_vlm("embed", "--model", "smolvlm-256m", "--detail", "low", "--image", document, "-o", saved)
    assert done.returncode == 0, done.stderr
    red, blue = np.load(saved).reshape(2, 64, 576)
    assert not np.allclose(red, blue)
