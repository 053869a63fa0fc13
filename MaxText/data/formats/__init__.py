"""One module for each format, and their `table`. A reader yields the records of a part of a file, from a cursor on."""
