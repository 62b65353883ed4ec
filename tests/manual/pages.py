"""The manual's pages, and the examples in a text."""

import re
import textwrap

from tests.support import ROOT

PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def examples_in(text):
    return [textwrap.dedent(code) for code in re.findall(r"^ *```python\n(.*?)^ *```", text, re.M | re.S)]
