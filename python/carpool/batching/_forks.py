"""Tells what was made in this process from what a forked child has of its parent's."""

import os

# What is made keeps the value that this has at the time.
generation = 0


def _count_fork() -> None:
    global generation
    generation += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
