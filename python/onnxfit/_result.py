"""How a run ended."""

import html
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ._hooks import Metrics, metrics_from


@dataclass(frozen=True)
class Result:
    """A run's files and scores. In a notebook, it shows the run's report with its curves.

    `metrics` are the last model's on the first validation set, and `best_metrics` those of the best model, which is
    that of `best_step`. `loss` is the latest training loss. `baselines` has the metrics of the "constant" answer and of
    the model at the "start", where those are known. `test_metrics` are the best model's on a test part that was kept
    for the end.
    """

    folder: Path
    last_model: Path | None
    best_model: Path | None
    metrics: Metrics
    best_metrics: Metrics
    best_step: int | None
    loss: float | None
    steps: int
    seconds: float
    reason: str
    baselines: dict[str, Metrics] = field(default_factory=dict)
    test_metrics: Metrics = field(default_factory=dict)

    @classmethod
    def _from_outcome(cls, outcome: dict[str, Any]) -> Self:
        best = outcome["best"] or {"metrics": [], "step": None}
        last_model, best_model = (outcome[name] and Path(outcome[name]) for name in ("last_model", "best_model"))
        metrics, best_metrics = (
            metrics_from(sets[0][1]) if sets else {} for sets in (outcome["metrics"], best["metrics"])
        )
        steps, seconds = outcome["progress"]["step"], sum(outcome["progress"]["timing"].values())
        scores = (metrics, best_metrics, best["step"], outcome["loss"])
        first: dict[str, Any] = next(iter(outcome["baselines"]), {})
        baselines = {name: metrics_from(first[name]) for name in ("constant", "start") if first.get(name)}
        reason, test = outcome["reason"], metrics_from(outcome["test"] or {})
        return cls(last_model.parent, last_model, best_model, *scores, steps, seconds, reason, baselines, test)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of the run's `metrics.jsonl`."""
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text("utf-8").splitlines()]

    def _repr_html_(self) -> str:
        page = html.escape((self.folder / "report.html").read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 720px; border: 0"></iframe>'
