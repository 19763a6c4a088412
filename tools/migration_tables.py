"""Writes the tables of docs/migration.md from python/rankherd/_import/settings.yaml."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/migration.md"
_FRAMEWORKS = ("verl", "nemo", "trl")


def with_current_tables(page: str) -> str:
    sections = yaml.safe_load((ROOT / "python/rankherd/_import/settings.yaml").read_bytes())
    lines = []
    for title, rows in sections.items():
        lines += [f"### {title}", "", "| rankherd | verl | NeMo-RL | TRL |", "|---|---|---|---|"]
        for ours, row in rows.items():
            cells = [ours.replace(".0.", ".N."), *(row.get(own, "") for own in _FRAMEWORKS)]
            spelt = [", ".join(f"`{key}`" for key in cell.split()) for cell in cells]
            if any(cells[1:]):
                lines.append(
                    f"| {' | '.join(spelt)} |".replace("|  |", "| |").replace("|  |", "| |")
                )
        lines.append("")
    tables = "\n".join(lines) + "\n"
    return re.sub(r"(?ms)^### .*?(?=^## )", lambda _: tables, page, count=1)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
