"""The generated sections of docs/benchmarks.md."""

import re
from pathlib import Path

PAGE_FILE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def replace_section(page, name, text):
    """Return `page` with `text` between the markers `<!-- name -->` and `<!-- /name -->`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    return re.sub(f"{start}.*{end}", lambda _: f"{start}\n{text.strip()}\n{end}", page, flags=re.S)
