"""Results as Markdown."""

from collections.abc import Iterable
from statistics import geometric_mean

from benchmarks.timing import Result

Races = dict[str, dict[str, Result]]


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_races(
    title: str, races: Races, mean: bool = False, last: tuple[str, dict[str, str]] | None = None
) -> None:
    """``last`` is one more column: its heading, and its cell for each race."""
    names = list(next(iter(races.values())))[1:]
    rows: list[list[object]] = [
        [label, f"{results['stock'].seconds * 1e3:.2f}", *(results[name] for name in names)]
        + ([last[1][label]] if last else [])
        for label, results in races.items()
    ]
    if mean:
        means = (geometric_mean(r[name].ratio for r in races.values()) for name in names)
        rows.append(["Geometric mean", "", *(f"**{value:.2f}**" for value in means)])
    print_table(title, ["", "stock, ms", *names, *([last[0]] if last else [])], rows)
