"""What `run` and `evaluate` return and save. Reading it needs neither torch nor MLflow."""

from ..data_prep.schema import Schema
from ..tasks.protocol import Protocol
from ..tasks.scores import NoReuseScore, Score

FORMAT_VERSION = 2
RESULT, EPISODES, REPORT = "result.json", "episodes.parquet", "report.html"


class BaselineScore(Score):
    gain: float
    """The method's accuracy less this one's."""
    gain_ci95: float
    """From their differences, episode by episode."""


class Stamps(Schema):
    """What whoever reads a score must know about it."""

    leaks: list[str] = []
    """Those that the recipe allowed."""
    overlap: str | None = None
    """What published weights are known to have seen of the test data."""
    departures: list[str] = []
    """From the training that the protocol prescribes."""
    class_names: str | None = None
    """What the method was told about the test classes, beyond their support images."""

    def stamps(self) -> list[tuple[str, str]]:
        """Each one's kind and text."""
        found = [("LEAK", text) for text in self.leaks]
        found += [("OVERLAP", self.overlap)] if self.overlap else []
        if self.class_names:
            found.append(("NAMES", f"uses the test classes' {self.class_names}"))
        return found + [("departure", text) for text in self.departures]


class Measured(Stamps, Score):
    """The score of one protocol, at one number of shots, on one source's test classes."""

    no_reuse: NoReuseScore | None = None
    """None if the images do not make two such episodes."""
    calibration_error: float
    auroc: float | None = None
    auroc_ci95: float | None = None
    sessions: list[float] | None = None
    """The accuracy after each. `accuracy` is the last."""
    baselines: dict[str, BaselineScore] = {}
    protocol: Protocol
    data: str
    split: str
    size: int
    rotations: bool
    grouped: bool
    """Whether groups were kept on one side of each episode."""
    test_classes: int
    test_images: int
    protocol_fingerprint: str
    test_fingerprint: str
    episodes_fingerprint: str
    """Equal for two scores only if they met the same images in the same roles."""
    test_seconds: float
    by_shots: dict[int, float]
    """Of the queries whose class had so many."""
    by_class: dict[str, float]


class Subject(Schema):
    """What was scored."""

    method: str
    family: str
    backbone: str
    pretraining: str
    external_weights: bool
    transductive: bool


class Result(Subject, Measured):
    """The first of `scores`, and what they are scores of."""

    format_version: int = FORMAT_VERSION
    run_id: str
    name: str
    model: str
    """What to give `evaluate`: a folder, or timm:NAME."""
    folder: str
    """It holds this result, and each episode's."""
    report: str | None = None
    skipped_files: int
    """Files of the source that are not in the store. `metashot prepare` lists them."""
    leaked_images: int
    """Train and val images that were left out because a later part holds them too."""
    train_seconds: float
    """Spent on updates, summed over the stages and the workers."""
    val_accuracy: float | None = None
    tasks_per_second: float | None = None
    """Of the last training stage, over all workers, without validation."""
    scores: list[Measured]
    """For each source, one for each number of shots."""
