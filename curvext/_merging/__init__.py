"""Results of several batches and ranks, merged into those of one big batch."""
