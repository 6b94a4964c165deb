"""What a sweep knows of its trials. It is all that a resumed sweep needs."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from ..data_prep.files import Place, write_file
from ..data_prep.stored import explaining_damage, read_versioned

FORMAT_VERSION = 1
LEDGER = "trials.json"
Status = Literal["running", "interrupted", "finished", "stopped early", "failed"]


def shown(value: Any) -> str:
    """A setting as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value)


class Validation(BaseModel):
    tasks: int
    accuracy: float
    """The trial's best so far, which is the checkpoint that it would keep."""
    at: float
    """Seconds into the search."""


class Trial(BaseModel):
    number: int
    settings: dict[str, Any]
    status: Status = "running"
    tasks: int = 0
    """Seen in meta-training."""
    val_accuracy: float | None = None
    validations: list[Validation] = []
    seconds: float = 0
    error: str | None = None
    run_id: str | None = None
    recorded: bool = False
    """Whether MLflow has its end."""

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "interrupted")

    @property
    def scored(self) -> bool:
        """Whether it can win."""
        return self.val_accuracy is not None and self.status != "failed"

    @property
    def percent(self) -> str:
        return "" if self.val_accuracy is None else f"{self.val_accuracy:.2%}"

    def summary(self) -> str:
        settings = " ".join(f"{key}={shown(value)}" for key, value in self.settings.items())
        score = (
            f"at {self.percent} after {self.tasks} tasks" if self.tasks else f"at {self.percent}"
        )
        if not self.ended:
            return f"Trial {self.number} was interrupted."
        if self.error:
            return f"Trial {self.number} failed ({settings}): {self.error}"
        return f"Trial {self.number} {self.status} {score}: {settings}"


class Ledger(BaseModel):
    format_version: int = FORMAT_VERSION
    seconds: float = 0
    """Spent searching, over all the sweep's starts."""
    trials: list[Trial] = []
    tests: list[tuple[int, int]] = []
    """Each winner that has met the test classes, and with how many seeds."""

    def ranking(self) -> list[Trial]:
        """Best first. Of equals, the one that has come further, and then the earlier one."""
        return sorted(self.trials, key=lambda t: (not t.scored, -(t.val_accuracy or 0), -t.tasks))

    def best_so_far(self) -> list[Validation]:
        """The validations that beat all before them, of trials that did not go on to fail."""
        climb: list[Validation] = []
        every = (each for trial in self.trials if trial.scored for each in trial.validations)
        for each in sorted(every, key=lambda each: each.at):
            if not climb or each.accuracy > climb[-1].accuracy:
                climb.append(each)
        return climb

    def write(self, folder: Place) -> None:
        write_file(folder / LEDGER, self.model_dump_json())

    @classmethod
    def read(cls, folder: Place) -> "Ledger":
        if not (folder / LEDGER).is_file():
            return cls()
        with explaining_damage(what := f"The sweep {folder}", "Delete it, or give another name."):
            return read_versioned(folder / LEDGER, cls, what)
