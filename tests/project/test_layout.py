"""How the tests themselves are arranged."""

import re

from support import TESTS


def test_no_file_imports_a_test():
    """By text, so that code which a test hands to a subprocess counts too."""
    importing = re.compile(r"^\s*(?:from|import) [\w., ]*\b(?:test_\w+|conftest)\b", re.MULTILINE)
    files = list(TESTS.rglob("*.py"))
    assert files and not [path for path in files if importing.search(path.read_text("utf-8"))]


def test_tests_lie_in_folders_and_helpers_in_support():
    for path in (path.relative_to(TESTS) for path in TESTS.rglob("*.py")):
        if path.name != "conftest.py":
            assert len(path.parts) > 1, path
            assert path.name.startswith("test_") != (path.parts[0] == "support"), path
