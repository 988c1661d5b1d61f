"""`nereid check`: whether a device computes correctly, and how fast, with random weights."""
