"""A hook for MkDocs, which lays the site out as the repository is. One relative link then serves it and a git host."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

# The pages, and what they link to.
PUBLISHED = (
    *("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "notebooks/*.ipynb", "jaxq/models/layers.py"),
    *(f"docs/**/*.{suffix}" for suffix in ("md", "png", "json", "css")),
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    paths = sorted(path.relative_to(root).as_posix() for pattern in PUBLISHED for path in root.glob(pattern))
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*of_theme, *(File(path, str(root), config.site_dir, config.use_directory_urls) for path in paths)])
