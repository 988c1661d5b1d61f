"""How many prompt tokens a step may take.

Nothing is cancelled, admitted or streamed during a step, so steps are sized by time.
"""

TARGET_SECONDS = 0.25
# Smaller chunks would spend their time reading weights, not multiplying.
LEAST_TOKENS = 64


class PrefillBudget:
    def __init__(self, most: int) -> None:
        self._most = most
        self.tokens = min(most, LEAST_TOKENS)

    def record(self, step_tokens: int, seconds: float) -> None:
        # Only a step that used its budget shows what prompt tokens cost.
        if step_tokens >= self.tokens:
            affordable = int(step_tokens * TARGET_SECONDS / seconds)
            self.tokens = min(self._most, max(LEAST_TOKENS, affordable))
