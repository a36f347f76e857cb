"""Show runs that wait for each other as a tree."""

from collections.abc import Iterator, Mapping, Sequence


def as_tree(after: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the ids in the order of a tree, each with the branch to draw before it.

    A run that waits for several is drawn below the last of them.
    """
    places = {run_id: place for place, run_id in enumerate(after)}
    children: dict[str | None, list[str]] = {}
    for run_id, earlier in after.items():
        parent = max((one for one in earlier if one in places), key=places.__getitem__, default=None)
        children.setdefault(parent, []).append(run_id)

    def below(parent: str, indent: str) -> Iterator[tuple[str, str]]:
        for child in (own := children.get(parent, [])):
            branch, trunk = ("└─ ", "   ") if child == own[-1] else ("├─ ", "│  ")
            yield child, indent + branch
            yield from below(child, indent + trunk)

    tree = dict(found for top in children.get(None, []) for found in ((top, ""), *below(top, "")))
    # Two pipelines may have ordered the same runs both ways.
    return tree | {run_id: "" for run_id in after if run_id not in tree}
