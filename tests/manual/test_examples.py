"""The Python examples of each page run, in order, as one program, and the links lead somewhere."""

import os
import pathlib
import re

import nbformat
import pytest
import transformers

from tests.manual.pages import PAGES, examples_in
from tests.real_layers import MODEL
from tests.support import ROOT

AS_TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
NOTEBOOKS = {
    path: "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown")
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="session")
def first_layers(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("first_layers"), transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    del model.model.layers[2:]
    model.config.num_hidden_layers = 2
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


@pytest.mark.unoptimized
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if examples_in(text)], ids=name_of)
def test_examples_run(page, run_examples, request, monkeypatch):
    examples = examples_in(PAGES[page])
    if MODEL in "".join(examples) and not os.environ.get("JAXQ_WHOLE_MODEL"):
        shadow = pathlib.Path(MODEL)  # A name that is on disk is not looked for on the Hub.
        shadow.parent.mkdir()
        shadow.symlink_to(request.getfixturevalue("first_layers"))
    for name, value in AS_TORCHRUN.items():
        monkeypatch.setenv(name, value)
    run_examples(name_of(page), examples)


@pytest.mark.parametrize("page", PAGES | NOTEBOOKS, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (PAGES | NOTEBOOKS)[page]):
        target = (page.parent / (file or page.name)).resolve()
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file
