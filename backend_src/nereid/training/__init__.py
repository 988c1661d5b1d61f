"""`nereid train-drafter`: distils a drafter from the model's own text."""
