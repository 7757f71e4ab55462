"""The loss's Hessian, its roots, and the other sources of columns."""
