"""A whole step as one graph for `torch.compile`."""
