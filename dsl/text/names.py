"""Names that are not yet taken."""


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, numbered if it is taken. The result is then taken too."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate
