"""The marks around a model's thought, and whether a prompt or a reply is inside one."""

from typing import Literal, NamedTuple

# How a prompt ends: inside a thought, after an empty one, or with the choice left to the model.
ThoughtState = Literal["open", "closed", "undecided"]
ENDING_TOKENS = 64  # enough of a prompt to hold an empty thought


class ThoughtMarks(NamedTuple):
    opening: str
    closing: str

    def state_after(self, prompt: str) -> ThoughtState:
        """How the prompt ends. Only its very end counts, as a user's text may hold marks too."""
        # White space is ignored, since templates and SentencePiece put it around marks.
        ending, opening, closing = ("".join(text.split()) for text in (prompt, *self))
        if ending.endswith(opening):
            return "open"
        return "closed" if ending.endswith(opening + closing) else "undecided"


THINK = ThoughtMarks("<think>", "</think>")
HARMONY = ThoughtMarks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
MUSE = ThoughtMarks(" to=self<|message|>", "<|eom|><|start|>assistant")
# Each key is a text that a chat template holds if its model writes those marks.
MARKS = {
    "<|channel|>analysis": HARMONY,
    "to=self<|message|>": MUSE,
    "<channel|>": ThoughtMarks("<|channel>thought", "<channel|>"),
    "[THINK]": ThoughtMarks("[THINK]", "[/THINK]"),
    "<seed:think>": ThoughtMarks("<seed:think>", "</seed:think>"),
    THINK.opening: THINK,
    THINK.closing: THINK,
}


def marks_in(template: str) -> ThoughtMarks | None:
    return next((marks for sign, marks in MARKS.items() if sign in template), None)


class ThoughtTracker:
    """Follows a reply token by token, and counts those of the thought that it begins with."""

    def __init__(self, marks: ThoughtMarks, is_open: bool) -> None:
        self._opening, self._closing = marks.opening.strip().encode(), marks.closing.encode()
        self.is_open, self.is_over = is_open, False
        self._seen, self._tail = 0, b""

    @property
    def tokens(self) -> int:
        """How many tokens the thought has so far, its marks included."""
        return self._seen if self.is_open or self.is_over else 0

    @property
    def unwritten_closing(self) -> str:
        """The closing mark, less any beginning of it that the reply ends in."""
        sizes = range(len(self._closing) - 1, -1, -1)
        written = next(size for size in sizes if self._tail.endswith(self._closing[:size]))
        return self._closing[written:].decode()

    def add(self, written: bytes) -> None:
        """Takes a token's bytes, or its name if it is special."""
        if self.is_over:
            return
        self._seen += 1
        text = self._tail + written
        if not self.is_open:
            text = text.lstrip()
            self.is_open = text.startswith(self._opening)
            if not (self.is_open or self._opening.startswith(text)):
                self.is_over, self._seen = True, 0  # the reply has no thought
        if self.is_open and self._closing in text:
            self.is_open, self.is_over = False, True
        self._tail = text[-len(self._closing) :] if self.is_open else text
