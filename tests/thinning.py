"""Parts a test's cases into those that every run has, and those that only `./run soak` adds."""

import pytest


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def in_turn(cases, plans):
    """Every case under every plan. Outside the soak, a case has the first plan and one other, taken in turn."""
    first, *others = plans
    return [
        (case, plan) if plan in (first, others[index % len(others)]) else soak(case, plan)
        for index, case in enumerate(cases)
        for plan in plans
    ]
