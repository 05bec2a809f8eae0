"""One module for each of the page's tabs, beside its template."""
