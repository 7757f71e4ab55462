"""All that is private, in rooms: base, forms, graph, samples, plan, curvature, run and drivers."""
