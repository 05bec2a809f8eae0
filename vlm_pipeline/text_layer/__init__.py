"""The words that are printed on a page, from a PDF's own text or from the text reader."""
