"""Put the stored notebooks in the manual, as pages."""

import base64
import re
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(name: str, content: str | bytes) -> None:
        files.append(File.generated(config, f"notebooks/{name}", content=content))

    for path in NOTEBOOKS.glob("*.ipynb"):
        parts = []
        for cell in nbformat.read(path, as_version=4).cells:
            code = cell.cell_type == "code"
            parts.append(f"```python\n{cell.source}\n```" if code else cell.source)
            for output in cell.get("outputs", []):
                data = output.get("data") or {"text/plain": output.text}
                if "image/png" in data:
                    picture = f"{path.stem}_{len(parts)}.png"
                    add(picture, base64.b64decode(data["image/png"]))
                    parts.append(f"![The figure that this code draws]({picture})")
                else:
                    parts.append(f"```text\n{data['text/plain'].rstrip()}\n```")
        add(f"{path.stem}.md", "\n\n".join(parts))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links lead to the `.ipynb` files in the repository, and to their pages here."""
    return re.sub(r"\(\.\./(notebooks/\w+)\.ipynb\)", r"(\1.md)", markdown)
