"""Runs over many images or records, which can be stopped and taken up again."""
