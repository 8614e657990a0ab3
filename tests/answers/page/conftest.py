import gc
import importlib

import pytest

from tests.judges.browser import browser


@pytest.fixture(scope="module")
def chromium():
    with browser() as page:
        yield page


@pytest.fixture(scope="session")
def write_page(tmp_path_factory):
    """Runs a command with --html, once for the same arguments, and gives the file."""
    pages = {}

    def write(command, *arguments, afresh=False):
        words = [str(getattr(argument, "path", argument)) for argument in arguments]
        if afresh or (command, *words) not in pages:
            path, threshold = tmp_path_factory.mktemp("page") / "page.html", gc.get_threshold()
            module = importlib.import_module(f"ptcap.cli.commands.{command}")
            module.command.main([*words, "--html", str(path)], standalone_mode=False)
            gc.set_threshold(*threshold)
            if afresh:
                return path
            pages[command, *words] = path
        return pages[command, *words]

    return write


@pytest.fixture
def show(chromium, write_page):
    """Opens a command's page. It must throw nothing, and ask for nothing but itself."""

    def check():
        assert chromium.problems == []
        assert all(url.endswith("page.html") or url == "data:," for url in chromium.requests)

    def open_page(*arguments, width=1280, afresh=False):
        check()
        chromium.open(write_page(*arguments, afresh=afresh), width)
        check()
        return chromium

    chromium.problems.clear()
    chromium.set_dark(False)
    yield open_page
    check()
