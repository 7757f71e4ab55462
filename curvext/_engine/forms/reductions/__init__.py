"""What is made of the forms that reach a parameter: stacks, squares, norms, dots and Kronecker factors."""
