"""Loading, in three steps: `source` names the tensors, `plan` checks and sizes them, and `fill`
writes the final buffers."""
