"""The table, a line at a time."""

from statistics import median

from .models import FOLDER

FOLDER.mkdir(parents=True, exist_ok=True)


def row(name, *cells):
    print(f"{name:<64}", *(f"{cell:<16}" for cell in cells), flush=True)


def ratio(name, ours, theirs):
    """The median of each round's ratio, since the machine's speed drifts between rounds."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    row(name, f"{median(ratios):.2f}", f"({min(ratios):.2f} to {max(ratios):.2f})")
