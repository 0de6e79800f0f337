"""The table in docs/families.md is made from the catalog. `python -m tests.families.test_docs` rewrites it."""

from collections import defaultdict
from pathlib import Path

from tests.families.catalog import FAMILIES, MULTIMODAL_CONFIGS

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
START, END = "<!-- table: start -->\n", "<!-- table: end -->\n"


def current_page():
    alike = defaultdict(list)
    for name, family in sorted(FAMILIES.items()):
        alike[str(family.gating), family.head, family.note].append(f"`{name}`" + " †" * (name in MULTIMODAL_CONFIGS))
    rows = ["| Model types | Gate weights | Head | Notes |", "|---|---|---|---|"]
    rows += [f"| {', '.join(names)} | {' | '.join(columns)} |" for columns, names in alike.items()]
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(START)
    return before + START + "\n".join(rows) + "\n" + END + rest.partition(END)[2]


def test_the_table_of_families_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run: python -m tests.families.test_docs"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
