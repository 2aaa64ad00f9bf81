"""A rank's work in one iteration."""

from __future__ import annotations


class Counts:
    """What the script counts wins over what its framework says, and that over what its model was given."""

    __slots__ = ("flops", "from_framework", "given_tokens", "in_inputs")

    def __init__(self) -> None:
        self.given_tokens: int | None = None
        self.flops: float | None = None
        self.from_framework = self.in_inputs = 0

    def add(self, tokens: int | None, flops: float | None) -> None:
        if tokens is not None:
            self.given_tokens = (self.given_tokens or 0) + tokens
        if flops is not None:
            self.flops = (self.flops or 0) + flops

    @property
    def given(self) -> bool:
        return self.given_tokens is not None or self.flops is not None

    @property
    def tokens(self) -> int | None:
        return self.from_framework or self.in_inputs or None if self.given_tokens is None else self.given_tokens
