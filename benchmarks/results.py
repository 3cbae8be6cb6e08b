"""What a row measured, and the ratios that follow."""

import statistics
from dataclasses import dataclass, field
from typing import Any, Self

from .rows import BEST, CROWDED, DATALOADER, SERIAL

OURS = "aioloader"
PEER = "peer"
"""The fastest of the peers other than DataLoader."""

AT = "aioloader at "
"""With a commit after it, the role of that commit."""

_ROLES = {BEST: (DATALOADER, CROWDED, SERIAL, PEER), DATALOADER: (DATALOADER, CROWDED, SERIAL)}


@dataclass(frozen=True)
class Figure:
    contender: str
    setting: dict[str, Any]
    rates: list[float]
    """One for each round."""

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass(frozen=True)
class Result:
    figures: dict[str, Figure] = field(default_factory=dict)
    """By role: OURS, DATALOADER, PEER, one of the row's references, or an earlier commit."""
    notes: list[str] = field(default_factory=list)
    """Whoever was not run or failed, and why."""
    environment: str = ""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        figures = {role: Figure(**figure) for role, figure in data["figures"].items()}
        return cls(figures, data["notes"], data["environment"])

    @property
    def commits(self) -> list[str]:
        return [role for role in self.figures if role.startswith(AT)]

    def best(self, reference: str) -> Figure | None:
        roles = _ROLES.get(reference, (reference,))
        figures = [self.figures[role] for role in roles if role in self.figures]
        return max(figures, key=lambda figure: figure.rate, default=None)

    def ratios(self, reference: str) -> list[float]:
        """aioloader's rate over the reference's, round by round."""
        ours, theirs = self.figures.get(OURS), self.best(reference)
        if ours is None or theirs is None:
            return []
        return [one / other for one, other in zip(ours.rates, theirs.rates, strict=True)]

    def ratio(self, reference: str) -> float | None:
        ratios = self.ratios(reference)
        return statistics.median(ratios) if ratios else None


def describe(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())
