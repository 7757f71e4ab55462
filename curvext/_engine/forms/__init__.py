"""Per-sample gradients in factored form."""
