import pytest

from tests import vocabularies
from tests.support import real, write_jsonl

TEXTS = ["plain words", "naïve 語 🙂\n\ttabs  and spaces", "a <|endoftext|> as text", "\ufffd"]


@pytest.mark.parametrize("name", ["tiny", pytest.param("gpt2", marks=pytest.mark.slow), "llama"])
def test_the_lengths_of_a_documents_tokens_add_up_to_its_text(tokenize, tiny, tmp_path, name):
    tokenizer = (
        real("tokenizers/llama_sp_bpe.tokenizer.json")
        if name == "llama"
        else {"tiny": tiny, "gpt2": vocabularies.GPT2}[name]
    )
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", TEXTS), "--val-tokens", 0, "--tokenizer", tokenizer)
    added_space = name == "llama"
    assert [data.token_bytes[d.tokens].sum() for d in data.documents()] == [
        len(t.encode()) + added_space for t in TEXTS
    ]
    assert len(data.token_bytes) == data.manifest["tokenizer"]["vocab_size"]
