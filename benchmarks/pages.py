"""The docs' pages that leaderboard.py writes, from leaderboard.yaml and leaderboard.json."""

import textwrap

COMMAND = """`make leaderboard BOARD_ARGS="--cub FOLDER --attributes FILE"` runs every row of
`benchmarks/leaderboard.yaml` and writes this page. It resumes where it stopped, and
`--only PATTERN` picks rows. `--omniglot`, `--cifar-fs` and `--eurosat` take local copies.

Scores are percentages on test classes, 5-way and at 1 / 5 shots unless stated, with 95%
intervals for these images. A gain is paired, on identical episodes. Each row is one training
seed, and no interval covers another. Seconds are those of one core, beside other work, on
processors of several generations. T is transductive, and N uses the test classes' names or
attributes."""
COLUMNS = (
    "Row",
    "Accuracy",
    "Gain",
    "Over",
    "Chosen",
    "Train s",
    "Test s",
    "Processor",
    "Published",
)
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
    found = {key: results.get(f"{name}/{key}") for key in table["rows"]}
    keys = list(found)
    if table.get("ranked"):
        keys.sort(key=lambda key: -found[key]["scores"][0]["accuracy"] if found[key] else 0)
    rows = [_cells(key, table["rows"][key], table, found[key]) for key in keys]
    values = {column: {cells.get(column) for cells in rows} - {None, ""} for column in COLUMNS}
    # What all rows share is said once.
    shared = {key: min(values[key]) for key in ("Over", "Processor") if len(values[key]) == 1}
    heads = {column: column for column in COLUMNS if values[column] and column not in shared}
    if "Over" in shared:
        heads["Gain"] = f"Gain over {shared['Over']}"
    lines = [heads.values(), ["---"] * len(heads), *([c.get(k, "") for k in heads] for c in rows)]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{text}\n\nProcessor: {shared['Processor']}." if "Processor" in shared else text


def _cells(key, row, table, found):
    if not found:
        return {"Row": key, "Accuracy": "not run"}
    scores = found["scores"]
    marks = {"T": found["transductive"], "N": scores[0]["class_names"]}
    gains = [score["gain"] for score in scores if "gain" in score]
    chosen = found.get("chosen", {}).items()
    return {
        "Row": ", ".join([key, *filter(marks.get, marks)]),
        "Accuracy": " / ".join(
            f"{100 * s['accuracy']:.1f} ± {100 * s['ci95']:.1f}" for s in scores
        ),
        "Gain": " / ".join(f"{100 * gain:+.2f} ± {100 * half:.2f}" for gain, half in gains),
        "Over": row.get("against", table.get("against")).rpartition("/")[2] if gains else "",
        "Chosen": ", ".join(f"{k.rpartition('.')[2]} {v}" for k, v in chosen).replace("'", ""),
        "Train s": str(found["train_seconds"] or ""),
        "Test s": f"{max(score['test_seconds'] for score in scores):.0f}",
        "Processor": found["cpu"],
        "Published": row.get("published", ""),
    }
