"""Which running heads and feet a document's text leaves out: page numbers, and what an earlier page already said."""

import re

PAGE_NUMBER = re.compile(r"(?i)[-– ]*(?:page |p\. ?|seite )?(?:\d{1,3}|[ivx]{1,6})(?: ?(?:of|von|/) ?\d{1,3})?[-– ]*")
_COUNTER = re.compile(r"(?i)^\d{1,3}(?=[ /])|(?:(?<=page )|(?<=seite )|(?<=p\. ))\d{1,4}\b|(?<=[ |])\d{1,3}$")
_REFERENCE = re.compile(r"(?i)(?:\b(?:no|nr|number|ref|invoice|order|receipt)\.?|n[°º]|[#:]) \d{1,3}$")


class RunningHeads:
    """Remembers one document's margins. Each is shown once, since it may be the only place of an invoice's number."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def is_new(self, text: str, page: int) -> bool:
        """Whether a margin's text says anything that is not yet said. Ask in the order of the pages."""
        # A number that grows with the page's is the page's, unless it is labelled as in a bundle of invoices.
        counted = _COUNTER.sub(lambda number: f"<{int(number[0]) - page}>", text, count=1)
        forms = {text} if _REFERENCE.search(text) and "page" not in text.lower() else {text, counted}
        is_new = self._seen.isdisjoint(forms) and not _is_bare_number(text)
        self._seen |= forms
        return is_new


def _is_bare_number(text: str) -> bool:
    """The first "1 of 3" is kept, since it tells whether pages are missing."""
    return bool(PAGE_NUMBER.fullmatch(text)) and len(re.findall(r"\d+", text)) < 2
