"""Where the model ends and the loss begins, and the roots of the loss's Hessian there."""
