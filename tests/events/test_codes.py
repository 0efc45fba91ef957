import re
from collections import Counter
from pathlib import Path

import ibweave
from tests.events.code_table import PAGE, find_declared_codes, render_page


def test_code_numbers_are_unique():
    number_counts = Counter(code.number for code in find_declared_codes())
    assert [number for number, count in number_counts.items() if count > 1] == []


def test_codes_are_declared_only_in_error_codes_modules():
    sources = Path(ibweave.__file__).parent.rglob("*.py")
    file_names = {path.name for path in sources if re.search(r"= ErrorCode\(", path.read_text())}
    assert file_names == {"error_codes.py", "error_code.py"}


def test_manual_lists_every_code():
    assert PAGE.read_text() == render_page(), "Run: python -m tests.events.code_table"
