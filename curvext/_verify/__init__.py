"""`verify`: the extensions against plain autograd, on the user's own model."""
