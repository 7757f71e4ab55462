"""Recording a forward pass, planning a backward pass from its graph, and running it."""
