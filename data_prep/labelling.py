"""Give each image of a source its class and its group, from folders and from tables."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .errors import UserError
from .label_tables import Entry, Listing, read_listing
from .layout import Layout, find_layout, holds_no_class, loosely
from .matching import Matcher
from .sources import SourceFile
from .store import Skipped
from .tables import check_table_size, looks_like_table

RULES = 3
"""Raise it when a source would be labelled otherwise, so that its store is rebuilt."""
NOT_FOUND = "not found"
Rows = list[tuple[str, Entry]]
"""Each with the name of its image."""


class Labelling(NamedTuple):
    class_of: dict[str, str]
    """By image name."""
    group_of: dict[str, str]
    parts: dict[str, set[str]]
    """For each class, which of the source's own train, val and test parts hold it."""
    skipped: list[Skipped]
    tables: list[str]
    """What was made of each."""


def label(files: list[SourceFile], by_table: bool = False) -> Labelling:
    """With `by_table`, the source is a table, and an image that it does not name is ignored."""
    images = [file for file in files if not looks_like_table(file.name)]
    listings = [_listing(file) for file in sorted(files) if looks_like_table(file.name)]
    matcher, folders = Matcher(images), find_layout(image.name for image in images)
    rows: Rows = [
        (i.name, Entry(i.name, i.name, i.label, i.group, i.part)) for i in images if i.label
    ]
    flat = by_table or bool(rows) or holds_no_class(set(folders.class_of.values()))
    skipped = []
    for listing in listings:
        matched = [(matcher.names(listing.name, entry), entry) for entry in listing.entries]
        absent = [
            e for names, e in matched if not names and (e.label or (e.group and e.label is None))
        ]
        if absent and absent[0].group and not any(names for names, _ in matched):
            raise UserError(
                f"No row of {listing.name} names an image of the source, so its groups would be "
                f"lost. The first is '{absent[0].path}'. Correct the paths, or move the table out."
            )
        rows += [(name, entry) for names, entry in matched for name in names]
        skipped += [Skipped(path=e.path, reason=f"{NOT_FOUND} ({e.where})") for e in absent]

    labelled = [(name, entry) for name, entry in rows if entry.label]
    reason = "not in a class folder, or a second rendering of one"
    if by_table or (labelled and (flat or _tables_decide(labelled, folders))):
        layout, reason = by_rows(labelled), "no table gives it a class"
    elif flat and (named := _from_imagenet_names(images)):
        layout = Layout(named, {})
    else:
        layout = Layout(folders.class_of, folders.parts or _parts(rows, folders.class_of))
    own = {name for name, _ in rows} if by_table else [image.name for image in images]
    skipped += [Skipped(path=name, reason=reason) for name in own if name not in layout.class_of]
    group_of = _agreed((name, entry.group, entry.where) for name, entry in rows if entry.group)
    summaries = [listing.summary for listing in listings]
    return Labelling(layout.class_of, group_of, layout.parts, skipped, summaries)


def _listing(table: SourceFile) -> Listing:
    check_table_size(table.name, table.length)
    return read_listing(table.read(), table.name)


def _tables_decide(labelled: Rows, folders: Layout) -> bool:
    """False if they only rename the class folders. Where neither is plain, it is an error."""
    held = [(folders.class_of.get(name, ""), entry) for name, entry in labelled]
    names = {folder for folder, _ in held}
    if names == {""}:
        raise UserError(
            f"{held[0][1].where}: the table labels only images that are outside the class folders. "
            "Give the table as the source to go by it, or move it out to go by the folders."
        )
    if holds_no_class(names, alone=False):
        return True
    groups = {(folder, entry.group) for folder, entry in held}
    if len(groups) == len(names) and all(group for _, group in groups):
        return True  # A folder for each patient or video.
    _check_renaming(held)
    return False


def _check_renaming(held: Rows) -> None:
    """Each folder must have one label, and each label one folder. `held` has rows by folder."""
    spelt = {loosely(folder): folder for folder, _ in held}
    label_of: dict[str, str | None] = {}
    folder_of: dict[str | None, str] = {}
    for folder, entry in held:
        namesake = spelt.get(loosely(str(entry.label)), folder)
        if (label := label_of.setdefault(folder, entry.label)) != entry.label:
            other = folder
        elif namesake != folder and not namesake.isdigit():
            other = label = namesake  # No renaming gives one folder another's name.
        elif (other := folder_of.setdefault(label, folder)) == folder:
            continue
        raise UserError(
            f"{entry.where}: the table and the folders disagree about the classes. The folder "
            f"'{folder}' has the label '{entry.label}', and '{other}' has '{label}'. Give the "
            "table as the source to go by its labels, or move it out to go by the folders."
        )


def _agreed(claims: Iterable[tuple[str, str, str]]) -> dict[str, str]:
    """Each image's value, from (image, value, row)."""
    found: dict[str, str] = {}
    for name, value, where in claims:
        if found.setdefault(name, value) != value:
            raise UserError(
                f"{where}: '{name}' has '{value}' here, and '{found[name]}' in an earlier row. "
                "Keep one of the two."
            )
    return found


def check_spellings(classes: dict[str, str]) -> None:
    """Refuse two spellings of one class. `classes` says where each was found."""
    spellings: dict[str, str] = {}
    for spelt, where in classes.items():
        if (first := spellings.setdefault(loosely(spelt), spelt)) != spelt:
            raise UserError(
                f"{where}: the class '{spelt}' looks like '{first}'. "
                "Spell them alike, or give them names that differ in more than case and spacing."
            )


def by_rows(labelled: Rows) -> Layout:
    check_spellings({str(entry.label): entry.where for _, entry in labelled})
    class_of = _agreed((name, str(entry.label), entry.where) for name, entry in labelled)
    return Layout(class_of, _parts(labelled, class_of))


def _parts(rows: Rows, class_of: dict[str, str]) -> dict[str, set[str]]:
    parts = defaultdict(set)
    for name, entry in rows:
        if entry.part and name in class_of:
            parts[class_of[name]].add(entry.part)
    return dict(parts)


def _from_imagenet_names(images: list[SourceFile]) -> dict[str, str]:
    """miniImageNet's files begin with their class."""
    found = ((i.name, re.match(r"(n\d{8})[\d_]", posixpath.basename(i.name))) for i in images)
    named = {name: match[1] for name, match in found if match}
    return named if 2 * len(named) > len(images) else {}
