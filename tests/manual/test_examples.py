"""The Python examples of each page run, in order, as one program."""

import re

import pytest

from tests.manual.pages import PAGES, examples_in
from tests.support import run_python

EXAMPLES = {page.name: examples_in(text) for page, text in PAGES.items()}


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_examples_run(page, tmp_path):
    program = [f"import os; os.chdir({str(tmp_path)!r})", *EXAMPLES[page], "print('done')"]
    assert run_python("\n".join(program), JAX_NUM_CPU_DEVICES="8", JAX_DISABLE_MOST_OPTIMIZATIONS="1").endswith("done")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / (file or page.name)).resolve()
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
