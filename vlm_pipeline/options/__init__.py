"""How options are declared, and those that all tasks share. A field is both a Python keyword and a flag."""
