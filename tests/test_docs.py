"""The manual's `sh` and `python` examples, run in order for each page, and its links."""

import re

import pytest

from tests.examples import EXAMPLE, PAGES, read, run_examples


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(read(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, samples, vlm_home):
    run_examples(EXAMPLE.findall(read(page)), tmp_path, samples)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], name
