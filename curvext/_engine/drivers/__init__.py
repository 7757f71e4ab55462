"""What calls a pass: over a data set, or compiled."""
