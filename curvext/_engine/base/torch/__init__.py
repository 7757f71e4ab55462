"""Every private name of torch that curvext relies on. A new release of torch is this folder's work."""
