"""Run the rows of leaderboard.yaml, and write the docs' pages from their results.

Every row is a named run or sweep, so the command resumes where it stopped.
"""

import argparse
import json
import re
import time
from functools import cache
from itertools import groupby, islice
from pathlib import Path

import pages
import torch
import yaml

from metashot.data_prep.cluster import ray_scope
from metashot.data_prep.errors import UserError
from metashot.data_prep.files import home, locked, scratch, staged_folder, write_file
from metashot.data_prep.prepare import locate, prepare
from metashot.data_prep.progress import silent
from metashot.data_prep.reading import labelled_images
from metashot.pipelines.memory import keep_freed_memory
from metashot.pipelines.overrides import flatten
from metashot.pipelines.run import run
from metashot.pipelines.saved import opened
from metashot.tasks.scores import Score
from metashot.tuning.sweep import sweep

HERE = Path(__file__).parent
RESULTS = HERE / "leaderboard.json"
SOURCES = ("omniglot", "cifar-fs", "eurosat", "cub", "attributes")
STORED = ("omniglot", "cifar-fs")
SCORE_KEYS = {"accuracy", "ci95", "episodes_fingerprint", "class_names", "data", "test_images"}


class Board:
    def __init__(self, options):
        self.options, self.folder = options, home() / "leaderboard"
        self.tables = yaml.safe_load((HERE / "leaderboard.yaml").read_bytes())

    @cache  # noqa: B019 (there is one board)
    def result(self, key):
        """Of the row TABLE/ROW, which runs first if it has not."""
        table, row = key.split("/")
        table = self.tables[table]
        row, name = table["rows"][row], "board-" + key.replace("/", "-")
        settings = flatten(table.get("settings", {})) | flatten(row.get("settings", {}))
        settings = {k: self.resolved(v) for k, v in settings.items()} | {"name": name}
        settings |= {"report": False, "train.threads": 1, "train.workers": self.options["workers"]}
        recipe = row.get("recipe", table.get("recipe"))
        began = time.perf_counter()
        if any(k.startswith("sweep.") for k in settings):
            found = sweep(recipe, settings | {"sweep.concurrent": self.options["workers"]})
            result = found.best
            chosen = {"chosen": result.settings, "trials": len(found.trials)}
        else:
            result, chosen = run(recipe, settings), {}
        print(f"{key}: {result.accuracy:.2%} in {time.perf_counter() - began:.0f} s", flush=True)
        self.record(key, result, chosen, row.get("against", table.get("against")))
        return result

    def resolved(self, value):
        """$NAME is a source, and @TABLE/ROW is that row's model."""
        if isinstance(value, list):
            return list(map(self.resolved, value))
        if isinstance(value, str) and value.startswith("@"):
            return self.result(value[1:]).model
        if isinstance(value, str) and value.startswith("$"):
            return self.source(*value[1:].split())
        return value

    @cache  # noqa: B019
    def source(self, name, *part):
        if not (given := self.options[name]):
            raise SystemExit(f"This row needs --{name}.")
        if not part and name in STORED:
            return str(prepare(given, self.folder / name, split=name).folder)
        if not part:
            return given
        with locked(target := self.folder / "-".join([name, *part])):
            if not target.is_dir():
                write_sample(given, target, *map(int, part))
        return str(target)

    def record(self, key, result, chosen, against):
        row = result.model_dump(include={"method", "family", "transductive", "val_accuracy"})
        row |= chosen | {"cpu": torch.cpu.get_capabilities()["cpu_name"]}
        row |= {"train_seconds": round(result.train_seconds), "scores": []}
        if against and "/" not in against:
            against = f"{key.split('/')[0]}/{against}"
        for number, score in enumerate(result.scores):
            entry = score.model_dump(include=SCORE_KEYS) | {"shots": score.protocol.shots}
            entry["test_seconds"] = round(score.test_seconds, 1)
            if against and against != key:
                entry["gain"] = _gain(result, self.result(against), number)
            row["scores"].append(entry)
        with locked(self.folder / "results"):
            write_file(RESULTS, _lines(json.loads(RESULTS.read_bytes()) | {key: row}))


def write_sample(source, target, start, stop, every):
    """The images from `start` to `stop`, by name, of one class in `every`."""
    with scratch() as spare, staged_folder(target) as staging:
        files, layout = labelled_images(locate(source, None)[0], spare / "spool", silent)
        by_class = groupby(files, lambda file: layout.class_of[file.name])
        for label, own in islice(by_class, 0, None, every):
            (staging / label).mkdir(parents=True)
            for number, file in enumerate(islice(own, start, stop)):
                (staging / label / f"{number}{Path(file.name).suffix}").write_bytes(file.read())


def _gain(ours, theirs, number):
    """Paired, episode by episode."""
    wanted = ours.scores[number].episodes_fingerprint
    position = [score.episodes_fingerprint for score in theirs.scores].index(wanted)
    with opened(ours.folder) as one, opened(theirs.folder) as other:
        gain = Score.of(one.accuracies(number, False) - other.accuracies(position, False))
    return [gain.accuracy, gain.ci95]


def _lines(results):
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    rows = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(rounded.items()))
    return "{\n" + ",\n".join(rows) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SOURCES:
        downloads = name not in ("cub", "attributes")
        parser.add_argument(f"--{name}", dest=name, default=name * downloads, help="a local copy")
    parser.add_argument("--only", default="", help="a pattern for TABLE/ROW; ^$ runs none")
    parser.add_argument("--workers", type=int, default=1, help="each has one core")
    board = Board(options := vars(parser.parse_args()))
    keep_freed_memory()
    torch.set_num_threads(options["workers"])
    failed = False
    with ray_scope():
        for name, table in board.tables.items():
            for key in (f"{name}/{row}" for row in table["rows"]):
                if re.search(options["only"], key):
                    try:
                        board.result(key)
                    except UserError as error:  # The other rows are still worth having.
                        print(f"{key}: {error}", flush=True)
                        failed = True
    for page, text in pages.render(board.tables, json.loads(RESULTS.read_bytes())).items():
        (HERE.parent / "docs" / page).write_text(text, "utf-8")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
