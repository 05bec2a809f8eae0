"""Each module here has a Typer `app`. It imports heavy code inside its commands, so that --help is quick."""
