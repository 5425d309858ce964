"""Ends a soak with the totals of what its tests counted."""

from collections import Counter


def pytest_terminal_summary(terminalreporter):
    totals = {}
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        if counts := dict(report.user_properties).get("counts"):
            totals.setdefault(report.head_line.partition("[")[0], Counter()).update(counts)
    for test, counts in totals.items():
        terminalreporter.write_line(
            f"{test}: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
        )
