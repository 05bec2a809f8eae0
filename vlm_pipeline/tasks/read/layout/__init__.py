"""From the lines of a text layer to blocks in reading order. No model is used here."""
