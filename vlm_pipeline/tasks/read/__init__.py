"""A page to its blocks of text, and blocks to Markdown, HTML and JSON."""
