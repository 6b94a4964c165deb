"""A run's report: one HTML page that needs no script, font or other file."""

import base64
import io
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, StrictUndefined
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image

from ..tasks.episodes import PADDING
from ..tasks.sampler import EpisodeSampler
from ..tasks.scores import percent
from .charts import charts
from .checkpoints import Position
from .exhibits import Exhibits
from .results import Result

_PICTURE_SIDE = 64
_MOST_WAYS, _MOST_SUPPORT, _MOST_QUERIES = 10, 5, 15
_MOST_CLASSES = 50


def report_page(
    result: Result, exhibits: Exhibits, stages: dict[str, Position], test: EpisodeSampler
) -> str:
    """`exhibits` and `test` are those of the result's first score."""
    pages = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    has_pictures = test.pool.store.manifest.kind == "pixels"
    by_class = sorted(result.by_class.items(), key=lambda pair: pair[1])
    return template.render(
        result=result,
        percent=percent,
        stamps=dict.fromkeys(pair for score in result.scores for pair in score.stamps()),
        charts={
            title: _data_url("svg+xml", svg)
            for title, svg in charts(result, exhibits, stages).items()
        },
        by_class=by_class[:_MOST_CLASSES],
        confused=[test.pool.classes[position] for position in exhibits.confused],
        confusions=exhibits.confusions,
        worst=max(
            (max(row[:n] + row[n + 1 :]) for n, row in enumerate(exhibits.confusions)), default=1
        ),
        map=_map(exhibits, test),
        hardest=[_episode(test, *hard) for hard in exhibits.hardest.items() if has_pictures],
    )


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _map(exhibits: Exhibits, test: EpisodeSampler) -> list[dict[str, Any]]:
    """Each class's name, colour, and points within 0..100."""
    from sklearn.manifold import TSNE

    groups = [*exhibits.points.values(), *exhibits.synthetic.values()]
    values = np.array([point for group in groups for point in group])
    # The usual start, from principal axes, divides by zero if the features have collapsed.
    settings = {"init": "random", "random_state": 0, "max_iter": 500, "n_jobs": 1}
    flat = TSNE(perplexity=min(20, (len(values) - 1) / 3), **settings).fit_transform(values)
    flat = 100 * (flat - flat.min(0)) / np.ptp(flat, axis=0).clip(min=1e-9)
    parts = np.split(flat, np.cumsum(list(map(len, groups))))
    return [
        {
            "name": test.pool.class_name(one),
            "colour": to_hex(colormaps["tab10"](number)),
            "points": parts[number],
            "synthetic": parts[len(exhibits.points) + number],
        }
        for number, one in enumerate(exhibits.points)
    ]


def _episode(test: EpisodeSampler, number: int, guesses: list[int]) -> dict[str, Any]:
    pool, draw, guessed = test.pool, test.draw([number]), np.array(guesses)
    names, answers = [pool.class_name(one) for one in draw.classes[0]], draw.answers[0]
    wrong = (guessed != answers) & (answers != PADDING)

    def picture(item: int, taken_for: int | None = None) -> dict[str, Any]:
        pixels = pool.images(np.array([item]), torch.device("cpu"))[0].movedim(0, -1)
        image = Image.fromarray((pixels * 255).round().byte().squeeze(-1).numpy())
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        image.save(content := io.BytesIO(), "JPEG", quality=90)
        path = pool.store.paths(pool.rows[[item // pool.turns]])[0]
        return {"url": _data_url("jpeg", content.getvalue()), "path": path, "taken_for": taken_for}

    def row(way: int) -> dict[str, Any]:
        asked = sorted(np.flatnonzero(answers == way), key=lambda query: not wrong[query])
        return {
            "way": way,
            "support": list(map(picture, draw.support[draw.labels == way][:_MOST_SUPPORT])),
            "query": [
                picture(draw.query[0, query], guesses[query] if wrong[query] else None)
                for query in asked[:_MOST_QUERIES]
            ],
        }

    mistakes = np.bincount(answers[wrong], minlength=len(names))
    ways = sorted(np.argsort(-mistakes, kind="stable")[:_MOST_WAYS].tolist())
    accuracy = 1 - wrong.sum() / (answers != PADDING).sum()
    return {"number": number, "accuracy": accuracy, "names": names, "rows": list(map(row, ways))}
