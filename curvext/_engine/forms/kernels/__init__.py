"""Tensors in, tensors out: products, patches, moments, and the memory that they work in."""
