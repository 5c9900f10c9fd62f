"""Regenerates the settings table at the end of docs/configs.md from imgclf/settings.py."""

from pathlib import Path

from imgclf.applicability import describe_conditions
from imgclf.settings import SETTINGS

PAGE_PATH = Path(__file__).resolve().parent.parent / "docs" / "configs.md"
_TABLE_HEADER = "| Setting | Default | Description |\n|---|---|---|\n"


def render_page() -> str:
    """Returns the contents of `PAGE_PATH` with the settings table regenerated."""
    rows = []
    for key, setting in SETTINGS.items():
        default = setting.format_value(setting.default)
        choices = f" One of {', '.join(f'`{choice}`' for choice in setting.choices)}." if setting.choices else ""
        description = f"{setting.description}{choices} {describe_conditions(key)}".rstrip()
        rows.append(f"| `{key}` | {default and f'`{default}`'} | {description} |\n")
    return PAGE_PATH.read_text(encoding="utf-8").partition(_TABLE_HEADER)[0] + _TABLE_HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
