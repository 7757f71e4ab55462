"""BackPACK's layers for single operations, under its module paths. New models can write the operation itself."""
