"""A function for each row of the command table. Heavy code is imported inside them, so that --help is quick."""
