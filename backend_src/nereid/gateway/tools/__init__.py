"""Tool calls: showing the tools to the model, forcing a call, and finding calls in its text."""
