"""Where the rows of a run go. A new output format is one module here."""
