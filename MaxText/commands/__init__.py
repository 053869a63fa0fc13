"""One file for each command. Its docstring is the help, and `run` takes the parsed arguments."""
