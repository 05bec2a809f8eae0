"""The command line, the web page and the HTTP API: parsing and presentation only."""
