import json

import pytest
import tokenizers
import torch
import transformers

from tests.support import yardstick_text

TEXT = "the quick brown fox\njumps over the lazy dog\n" * 5


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "[bold]"
    vocabulary = {word: index for index, word in enumerate(["?", *sorted(set(TEXT.split()))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(vocabulary), n_positions=16, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.network
def test_the_published_yardstick(jaxq_command, real_model):
    """The figures are torchao's, on the same model and text. Fused projections share a global scale."""
    yardstick = {
        "original": (16.719, 0, None),
        "fp8_128x128": (16.897, 0.0129, 31.55),
        "nvfp4": (19.867, 0.1976, 20.47),
    }
    options = "--text", yardstick_text(), "--formats", "fp8_128x128", "nvfp4", "--json"
    status, printed, _ = jaxq_command("eval", real_model, *options)
    assert status == 0
    for result, (name, (perplexity, kl, sqnr)) in zip(json.loads(printed)["results"], yardstick.items(), strict=True):
        assert result["format"] == name
        assert result["perplexity"] == pytest.approx(perplexity, rel=0.015)
        assert result["kl"] == pytest.approx(kl, rel=0.2)
        assert result["weight_sqnr_db"] == pytest.approx(sqnr, abs=0.1)


@pytest.mark.network
def test_what_an_fp8_cache_and_fp8_attention_cost(jaxq_command, real_model):
    options = "--text", yardstick_text(), "--cache", "fp8", "--attention", "fp8", "--tokens", 512, "--json"
    printed = jaxq_command("eval", real_model, *options)[1]
    _, cache, attention = json.loads(printed)["results"]
    assert 0.003 < cache["kl"] <= 0.012
    assert 0.003 < attention["kl"] <= 0.015


@pytest.mark.slow
@pytest.mark.unoptimized
def test_a_cache_and_attention_have_rows(jaxq_command, tiny_model):
    printed = jaxq_command("eval", tiny_model, "--cache", "nvfp4", "--attention", "fp8", "--tokens", 32, "--json")[1]
    original, cache, attention = json.loads(printed)["results"]
    assert (cache["format"], attention["format"]) == ("nvfp4 cache", "fp8 attention")
    assert cache["kl"] > attention["kl"] > original["kl"]


def test_tables_for_a_folder(jaxq_command, tiny_model):
    status, printed, _ = jaxq_command("eval", tiny_model, "--formats", "fp8,mxfp4:floor", "--tokens", 33)
    assert status == 0
    assert "[bold]:32tokensofmodel-writtensampletext" in "".join(printed.split())
    assert "mxfp4:floor" in printed
    assert "transformer.h.0." in printed


@pytest.mark.slow
def test_the_rotated_scheme_has_a_row(jaxq_command, tiny_model):
    printed = jaxq_command("eval", tiny_model, "--formats", "rotated_w4a4", "--tokens", 33, "--json")[1]
    original, rotated = json.loads(printed)["results"]
    assert rotated["format"] == "rotated_w4a4"
    assert rotated["weight_sqnr_db"] == pytest.approx(20.5, abs=0.5)
    assert rotated["kl"] > 0
    assert rotated["size_bytes"] < original["size_bytes"] / 2


def test_a_text_saved_on_windows_gives_the_same_figures(jaxq_command, tiny_model, tmp_path):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "windows").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, windows = (
        jaxq_command("eval", tiny_model, "--formats", "fp8", "--json", "--text", tmp_path / name)[1]
        for name in ("clean", "windows")
    )
    assert json.loads(clean) == json.loads(windows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"fox", "needs 2"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (TEXT.encode("utf-16-le"), "UTF-8"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "one token", "utf-16", "utf-16 unmarked", "missing"],
)
def test_bad_text(content, message, jaxq_command, tiny_model, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    status, _, errors = jaxq_command("eval", tiny_model, "--text", tmp_path / "text")
    assert status == 2
    assert message in errors


def test_bad_formats_and_models(jaxq_command, tiny_model, tmp_path):
    for arguments, message in [
        ((tiny_model, "--formats", "fp6"), "unknown format 'fp6'"),
        ((tiny_model, "--formats", "nvfp4:floor"), "rule 'floor'"),
        ((tiny_model, "--cache", "mxfp4"), "--cache does not take 'mxfp4'"),
        ((tmp_path / "absent",), "does not exist"),
        ((tmp_path,), "no safetensors file"),
        (("not a name",), "not a name does not exist"),
    ]:
        status, _, errors = jaxq_command("eval", *arguments)
        assert status == 2
        assert message in errors


def test_a_quantized_checkpoint_against_its_original(jaxq_command, tiny_model, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    original, converted = tmp_path / "original", tmp_path / "converted"
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(original)
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(original)
    jaxq_command("convert", original, converted, "--format", "mxfp4")
    stored, in_memory = (
        json.loads(jaxq_command("eval", *arguments, "--tokens", 32, "--json")[1])["results"]
        for arguments in ((converted, "--reference", original), (original, "--formats", "mxfp4"))
    )
    assert stored == in_memory
    unchanged = json.loads(jaxq_command("eval", original, "--reference", original, "--tokens", 32, "--json")[1])
    assert [each["format"] for each in unchanged["results"]] == ["original", "unquantized"]
    assert "not the original" in jaxq_command("eval", converted, "--reference", tiny_model)[2]
    assert "as it is stored" in jaxq_command("eval", converted, "--formats", "fp8")[2]
