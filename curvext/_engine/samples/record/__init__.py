"""What the forward pass notes on the graph, and the few calls that it rewrites."""
