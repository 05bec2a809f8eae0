"""Ways of asking that get usable answers from small models: caption styles, and a question for each field."""
