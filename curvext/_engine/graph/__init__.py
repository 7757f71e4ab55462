"""The autograd graph as data, and cotangents carried through it."""
