"""Tool calls: which tools a reply may call, how the model writes a call, and its grammar."""
