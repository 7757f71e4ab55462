"""Matrix-free products on an existing graph, under BackPACK's module paths."""
