"""The README as a package index shows it, where a relative link would lead nowhere.

With a `Source` among `[project.urls]`, links and pictures point into that repository.
Without one, a link becomes its text and a picture is left out.
"""

import re
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface

_LINK = re.compile(r"(!?)\[([^\]\n]+)\]\((?!https?:)([^)\s]+)\)")


class Readme(MetadataHookInterface):
    def update(self, metadata: dict) -> None:
        source = metadata.get("urls", {}).get("Source", "").rstrip("/")

        def absolute(link: re.Match) -> str:
            picture, text, path = link.groups()
            if not source:
                return "" if picture else text
            view = "raw" if picture else "blob"
            return f"{picture}[{text}]({source}/{view}/main/{path})"

        text = _LINK.sub(absolute, Path(self.root, "README.md").read_text("utf-8"))
        metadata["readme"] = {"content-type": "text/markdown", "text": text}
