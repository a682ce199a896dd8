"""`python -m manual.reference FOLDER` writes the reference's pages."""

import sys
from pathlib import Path

from manual.reference.commands import commands_page
from manual.reference.flags import flags_page
from manual.reference.names import python_page, runtime_page

PAGES = {"flags.md": flags_page, "commands.md": commands_page, "runtime.md": runtime_page, "python.md": python_page}
NOTICE = "<!-- The build writes this page from the source. Edit that, or manual/reference/. -->"

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(sys.argv[1], name).write_text(f"{page()}\n\n{NOTICE}\n", encoding="utf-8")
