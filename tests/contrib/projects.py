"""A framework's project in a folder of its own, driven through the framework's commands."""

import shutil
import subprocess
import sys
import textwrap


class Project:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def write(self, path, text):
        (file := self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        # Bytecode could hide an edit that is made within the same second.
        shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)

    def append(self, path, text):
        self.write(path, self.read(path) + textwrap.dedent(text))

    def replace(self, path, old, new):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new))

    def read(self, path):
        return (self.folder / path).read_text(encoding="utf-8")

    def python(self, *arguments, status=0):
        """What it printed, once it has ended with that status."""
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout
