"""Every option, declared once. A field is both a Python keyword and a command-line flag."""
