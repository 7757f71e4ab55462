"""Small conversions, under BackPACK's module paths."""
