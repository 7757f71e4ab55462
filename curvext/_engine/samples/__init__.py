"""Which sample owns each element of each tensor, from the model's input through to its predictions."""
