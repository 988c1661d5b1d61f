"""Splits a reply into reasoning, text and tool calls as it streams, in the model's own form.

The result does not depend on how the text is cut up, and each character is read a bounded number of
times. Nothing here needs the model's files, so the gateway and Triton's own clients share it.
"""
