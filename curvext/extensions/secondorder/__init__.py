"""BackPACK's module path to the options of `HBP`."""
