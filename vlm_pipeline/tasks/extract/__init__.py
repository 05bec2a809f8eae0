"""Values for the fields of a schema."""
