"""The autograd graph as data: its operations, what kind each is, and how cotangents pass through them."""
