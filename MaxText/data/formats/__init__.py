"""One reader for each format. A reader gives the records of a part of a file, from a mark on."""
