"""Tokens a second, over the training steps alone."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Batch = TypeVar("Batch")


@dataclasses.dataclass
class Speed(Generic[Batch]):
    count_tokens: Callable[[Batch], int] | None
    warm: bool = False
    tokens: int = 0
    seconds: float = 0.0

    @contextlib.contextmanager
    def timing(self, batch: Batch) -> Iterator[None]:
        """The first step does not count, since it may compile."""
        start = time.perf_counter()
        yield
        if self.warm and self.count_tokens:
            self.seconds += time.perf_counter() - start
            self.tokens += self.count_tokens(batch)
        self.warm = True

    def suffix(self) -> str:
        """The end of a line of progress, which is empty until there is something to say."""
        return f", {self.tokens / self.seconds:,.0f} tokens a second" if self.seconds else ""
