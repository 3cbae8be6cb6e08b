"""What a row measured, and the ratios that follow."""

from dataclasses import dataclass, field
from typing import Any, Self

from .rows import BEST, DATALOADER

OURS = "aioloader"
PEER = "peer"
"""The fastest of the peers other than DataLoader."""


@dataclass(frozen=True)
class Figure:
    contender: str
    setting: dict[str, Any]
    rate: float


@dataclass(frozen=True)
class Result:
    figures: dict[str, Figure] = field(default_factory=dict)
    """By role: OURS, DATALOADER, PEER, or one of the row's references."""
    notes: list[str] = field(default_factory=list)
    """Whoever was not run or failed, and why."""
    environment: str = ""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        figures = {role: Figure(**figure) for role, figure in data["figures"].items()}
        return cls(figures, data["notes"], data["environment"])

    def ratio(self, reference: str) -> float | None:
        roles = (DATALOADER, PEER) if reference == BEST else (reference,)
        rates = [self.figures[role].rate for role in roles if role in self.figures]
        return self.figures[OURS].rate / max(rates) if rates and OURS in self.figures else None


def describe(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())
