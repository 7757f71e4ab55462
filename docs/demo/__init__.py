"""Train a small residual network on handwritten digits, and show what its backward pass knows."""
