"""Names that are not yet taken."""

from collections.abc import Container


def unused_name(name: str, taken: set[str], avoiding: Container[str] = ()) -> str:
    """`name`, numbered if it is taken or to be avoided. The result is then taken too."""
    candidate, number = name, 1
    while candidate in taken or candidate in avoiding:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate
