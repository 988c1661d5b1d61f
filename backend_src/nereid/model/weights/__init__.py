"""Loading, in three steps: `stored` lists the tensors, `plan` checks and sizes them, and `fill`
writes the final buffers."""
