"""A run's progress in a notebook, which does not show what the native library writes to standard error."""

import html
import sys
import time
from typing import Any

from ._hooks import Evaluation, Hook, Run

# Seconds between redrawings.
_INTERVAL = 0.25


class Progress(Hook):
    """One line of output, which is redrawn."""

    name = "notebook-progress"

    def __init__(self, display: Any) -> None:
        self._display = display.display({"text/html": ""}, raw=True, display_id=True)
        self._drawn, self._loss, self._scores = 0.0, "", ""

    def after_step(self, run: Run, loss: float) -> None:
        self._loss = f", loss {loss:.4g}"
        if time.monotonic() - self._drawn > _INTERVAL:
            self._draw(run)

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        metrics = list(next(iter(evaluation.metrics.values()), {}).items())[:4]
        self._scores = "; validation: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics)

    def after_run(self, run: Run, reason: str) -> None:
        self._draw(run)

    def _draw(self, run: Run) -> None:
        text = f"step {run.step}{f' of {run.total_steps}' if run.total_steps else ''}{self._loss}{self._scores}"
        bar = f'<progress value="{run.step}" max="{run.total_steps}"></progress> ' if run.total_steps else ""
        self._display.update({"text/html": bar + html.escape(text), "text/plain": text}, raw=True)
        self._drawn = time.monotonic()


def progress() -> Progress | None:
    """The hook, if this is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    in_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return Progress(sys.modules["IPython.display"]) if in_kernel else None
