"""From logits to the tokens that are kept: sampling and beams, penalties and grammars."""
