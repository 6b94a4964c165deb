"""The docs' pages that leaderboard.py writes, from leaderboard.yaml and leaderboard.json."""

import textwrap

COMMAND = """`make leaderboard BOARD_ARGS="--cub FOLDER --attributes FILE"` runs every row of
`benchmarks/leaderboard.yaml` and writes this page. It resumes where it stopped, and
`--only PATTERN` picks rows. `--omniglot`, `--cifar-fs` and `--eurosat` take local copies.

Scores are percentages on test classes, 5-way and at 1 / 5 shots unless stated, with 95%
intervals for these images. A gain is paired, on identical episodes. Each row is one training
seed, and no interval covers another. Seconds are those of one core of an AMD EPYC with
AVX-512, beside other work. T is transductive, and N uses the test classes' names or attributes."""
HEADS = {
    "leaderboard.md": f"# Leaderboard\n\n{COMMAND}\n[Gains](gains.md) has what each part adds.",
    "gains.md": "# What each part gains\n\nEach [part](parts.md) beside the same recipe without "
    f"it. Settings are the defaults or the recipes'.\n\n{COMMAND}",
}


def render(tables, results):
    """Each page's text, by file name."""
    pages = dict(HEADS)
    for name, table in tables.items():
        if "page" in table:
            about = textwrap.fill(table["about"], 100, break_on_hyphens=False)
            pages[table["page"]] += f"\n\n## {table['title']}\n\n{about}\n\n"
            pages[table["page"]] += _table(name, table, results)
    return {page: text + "\n" for page, text in pages.items()}


def _table(name, table, results):
    rows = [
        (found and -found["scores"][0]["accuracy"], _cells(key, row, table, found))
        for key, row in table["rows"].items()
        for found in [results.get(f"{name}/{key}", {})]
    ]
    if table.get("ranked"):
        rows.sort(key=lambda pair: pair[0] or 0)
    order = ("Row", "Accuracy", "Gain", "Over", "Chosen", "Train s", "Test s", "Published")
    columns = [column for column in order if any(cells.get(column) for _, cells in rows)]
    if len({cells.get("Over") for _, cells in rows} - {None, ""}) == 1:
        over = next(cells["Over"] for _, cells in rows if cells.get("Over"))
        columns.remove("Over")
        heads = [f"Gain over {over}" if column == "Gain" else column for column in columns]
    else:
        heads = columns
    lines = [heads, ["---"] * len(columns), *([c.get(k, "") for k in columns] for _, c in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(key, row, table, found):
    if not found:
        return {"Row": key, "Accuracy": "not run"}
    scores = found["scores"]
    marks = ["T"] * found["transductive"] + ["N"] * bool(scores[0]["class_names"])
    gains = [score["gain"] for score in scores if "gain" in score]
    chosen = found.get("chosen", {}).items()
    return {
        "Row": ", ".join([key, *marks]),
        "Accuracy": " / ".join(
            f"{100 * s['accuracy']:.1f} ± {100 * s['ci95']:.1f}" for s in scores
        ),
        "Gain": " / ".join(f"{100 * gain:+.2f} ± {100 * half:.2f}" for gain, half in gains),
        "Over": row.get("against", table.get("against", "")).rpartition("/")[2] * bool(gains),
        "Chosen": ", ".join(f"{k.rpartition('.')[2]} {v}" for k, v in chosen).replace("'", ""),
        "Train s": str(found["train_seconds"] or ""),
        "Test s": f"{max(score['test_seconds'] for score in scores):.0f}",
        "Published": row.get("published", ""),
    }
