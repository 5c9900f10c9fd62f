import re
import shlex
from pathlib import Path

import pytest

from imgclf.arguments import parse_arguments
from imgclf.main import main
from imgclf.settings import SETTINGS
from scripts import document_settings

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
PAGE_PATHS = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def extract_code_blocks(page_path):
    """Returns (language, code) for each shell or Python code block."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page_path.read_text(), re.DOTALL | re.MULTILINE)


def extract_commands(code):
    """Returns the arguments of each imgclf command in the shell script `code`."""
    commands = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [argv[1:] for argv in commands if argv[:1] in (["imgclf"], ["scripts/imgclf"])]


def test_settings_table_matches_schema():
    expected_page = document_settings.render_page()
    assert document_settings.PAGE_PATH.read_text() == expected_page, "run scripts/document_settings.py"


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_point_to_existing_files(page_path):
    link_targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page_path.read_text())
    assert [target for target in link_targets if not (page_path.parent / target).exists()] == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_documented_commands_use_valid_options_and_settings(page_path):
    documented_keys = set(re.findall(r"--config\.([a-z_]+(?:\.[a-z_]+)?)=", page_path.read_text()))
    for language, code in extract_code_blocks(page_path):
        for argv in extract_commands(code) if language == "sh" else []:
            documented_keys |= parse_arguments(argv).overrides.keys()  # Raises UserError for an invalid option.
    assert documented_keys <= SETTINGS.keys()


@pytest.mark.parametrize("page_name", ["usage.md", "configs.md", "ablations.md", "accelerators.md"])
def test_examples_run_in_order(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code_blocks = extract_code_blocks(REPOSITORY_ROOT / "docs" / page_name)
    assert code_blocks
    for language, code in code_blocks:
        if language == "python":
            exec(code, {"__name__": "__main__"})
        else:
            assert [main(argv) for argv in extract_commands(code)] == [0] * len(code.splitlines())
