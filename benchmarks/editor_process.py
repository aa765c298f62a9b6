"""Launching `iarap edit` and Chromium, for the editor's benchmarks."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from playwright.sync_api import Page, Playwright

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--enable-unsafe-swiftshader",
]


@contextmanager
def launch_editor(arguments: Sequence[object]) -> Iterator[str]:
    """Run `iarap edit` with `arguments` on a free port, and yield its address as HOST:PORT."""
    command = [sys.executable, "-m", "iarap", "edit", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://(\S+)", process.stdout.readline())[1]
        finally:
            process.terminate()
            process.communicate()


def open_page(playwright: Playwright) -> Page:
    """Launch Chromium, and return a blank page."""
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
    return browser.new_page(viewport={"width": 820, "height": 580})
