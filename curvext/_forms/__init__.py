"""Per-sample gradients in factored forms, and the statistics of those forms. Tensors in, tensors out."""
