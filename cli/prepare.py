from typing import Annotated

import typer

from .output import Json, print_json, print_rows, progress

_MOST_LISTED = 20


def prepare(
    source: Annotated[
        str, typer.Argument(help="A folder of class folders, an archive, a table or a benchmark.")
    ],
    store: Annotated[str, typer.Argument(help="The folder to write.")],
    size: Annotated[
        int | None, typer.Option(help="The images' side. Default: the benchmark's, or 84.")
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FILE", help="A published split, or a class,split table."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Decode and resize images into a store."""
    from ..data_prep.prepare import prepare

    with progress() as report:
        prepared = prepare(source, store, size, split, report)
    manifest = prepared.manifest
    leaked = prepared.paths(prepared.leaks(manifest.split).nonzero()[0])
    groups = 0 if prepared.groups is None else len(set(prepared.groups.tolist()))
    if as_json:
        print_json(
            {
                "store": str(prepared.folder),
                "images": len(prepared),
                "classes": len(manifest.classes),
                "groups": groups,
                "size": manifest.origin.size,
                "split": {"name": manifest.split.name, **manifest.split.sizes()},
                "fingerprint": manifest.fingerprint,
                "skipped": [entry.model_dump() for entry in manifest.skipped],
                "leaked": leaked,
                "tables": manifest.tables,
            }
        )
        return
    parts = ", ".join(f"{count} {part}" for part, count in manifest.split.sizes().items())
    unit = "numbers" if manifest.columns else "px"
    notes = [("table", summary) for summary in manifest.tables]
    notes += [("skipped", f"{entry.path!r}: {entry.reason}") for entry in manifest.skipped]
    notes += [("leaked", f"{path!r}: a later part of the split holds it too") for path in leaked]
    if len(notes) > _MOST_LISTED:
        notes[_MOST_LISTED:] = [("", f"and {len(notes) - _MOST_LISTED} more; --json lists all")]
    print_rows(
        [
            ("store", str(prepared.folder)),
            ("images", f"{len(prepared)} of {manifest.origin.size} {unit}"),
            ("classes", f"{len(manifest.classes)}: {parts} (split: {manifest.split.name})"),
            *([("groups", str(groups))] if groups else []),
            *notes,
        ]
    )
