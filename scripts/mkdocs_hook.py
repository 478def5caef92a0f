"""Add the pages that docs/ does not hold: the flags, from --help, and the Markdown files at the repository's root.

Links are written for the repository, so that they work there too. They are changed here for the site, which is flat.
"""

import re
from pathlib import Path

import click
from mkdocs.structure.files import File

from lmshard.cli import cli

ROOT = Path(__file__).parent.parent
PAGE_NAMES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def flags_page():
    group = click.Context(cli, info_name="lmshard", terminal_width=100, **cli.context_settings)
    sections = ["# Flags", "This is what `lmshard COMMAND --help` prints."]
    for name, command in cli.commands.items():
        if not command.hidden:
            text = command.get_help(click.Context(command, info_name=name, parent=group))
            sections.append(f"## {name}\n\n```text\n{text}\n```")
    return "\n\n".join(sections)


def on_files(files, config):
    for name, page in PAGE_NAMES.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text(encoding="utf-8")))
    files.append(File.generated(config, "flags.md", content=flags_page()))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:docs/|\.\./)?(\w+\.\w+)", lambda link: f"]({PAGE_NAMES.get(link[1], link[1])}", markdown)
