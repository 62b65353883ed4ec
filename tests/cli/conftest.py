import pytest
import transformers

from tests.real_layers import MODEL


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """A folder from transformers, which also downloads from mirrors that cannot list a repository."""
    folder = tmp_path_factory.mktemp("real_model")
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder
