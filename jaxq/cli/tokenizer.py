"""A checkpoint's tokenizer and chat template. They are transformers', which needs no torch for them."""

import os

import jaxq
from jaxq.cli.console import UsageError


class Tokenizer:
    def __init__(self, checkpoint: jaxq.Checkpoint) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would remark on the lack of torch.
        try:
            import transformers
        except ModuleNotFoundError as error:
            raise UsageError("a tokenizer needs transformers; install jaxq with its `text` extra") from error
        self._folder = checkpoint.folder
        if not any(any(self._folder.glob(each)) for each in ("*token*", "vocab*", "*.model", "tekken.json")):
            raise UsageError(f"{self._folder} has no tokenizer; copy tokenizer.json and its config from the original")
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # Each kind of tokenizer has errors of its own.
            raise UsageError(f"cannot load the tokenizer in {self._folder}: {_first_line(error)}") from error

    def encode(self, text: str, *, least: int = 1, special_tokens: bool = False) -> list[int]:
        ids = self._tokenizer(text, add_special_tokens=special_tokens)["input_ids"]
        if len(ids) < least:
            raise UsageError(
                f"the tokenizer in {self._folder} finds {len(ids)} token(s) in the text, which needs {least}"
            )
        return ids

    def prompt(self, text: str, system: str | None, *, chat: bool) -> list[int]:
        """As a user's turn in a chat, if the model has a template."""
        if not (chat and self._tokenizer.chat_template):
            if system is not None:
                raise UsageError("--system needs a chat template; put its text into the prompt")
            return self.encode(text, special_tokens=True)
        turns = [
            {"role": role, "content": own} for role, own in (("system", system), ("user", text)) if own is not None
        ]
        try:
            return self.encode(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template may raise whatever it likes.
            raise UsageError(
                f"the chat template in {self._folder} fails: {_first_line(error)}; try --no-chat"
            ) from error

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
