"""KFRA's own way down the graph: one dense matrix, carried along a chain of layers."""
