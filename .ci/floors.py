"""Prints the lowest version of each dependency that pyproject.toml allows, as pip requirements."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
for group in project["dependencies"], *project["optional-dependencies"].values():
    for requirement in group:
        print(requirement.replace(">=", "==", 1))
# carpool does not use it, and must be able to live beside it.
print("pydantic<2")
