"""The parts of `KFACPreconditioner`: its running blocks, and what it reads off a loss."""
