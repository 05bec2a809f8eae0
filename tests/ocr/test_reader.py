import numpy as np
import pytest

import vlm_pipeline as vp


@pytest.mark.parametrize("turns", range(4))
def test_a_receipt_is_read_whichever_way_up_it_is(loaded_text_reader, samples, turns):
    page = loaded_text_reader.read(np.ascontiguousarray(np.rot90(vp.read_image(samples / "receipt.png"), -turns)))
    assert page.angle == pytest.approx(90 * turns, abs=1)
    assert "TOTAL" in page.text.upper()
