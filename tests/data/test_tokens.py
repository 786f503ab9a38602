import json

import pytest

from spirula import SpirulaError
from spirula.data.tokens import decode, find_tokenizer, read_tokens

pytest.importorskip("tokenizers")

WORDS = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}} | {
    "model": {"type": "WordLevel", "vocab": {"?": 0, "Bär": 1, "Bör": 2}, "unk_token": "?"},
    "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_text_is_tokenized_whole_in_any_encoding(tmp_path, encoding):
    (tmp_path / "words.json").write_text(json.dumps(WORDS))
    tokenizer, vocabulary = find_tokenizer(str(tmp_path / "words.json"))
    (tmp_path / "a.txt").write_text("Bär Bör Bär\nBör\n", encoding)
    assert read_tokens(tmp_path / "a.txt", tokenizer, vocabulary).tolist() == [1, 2, 1, 2]
    assert "".join(decode([2, 1], tokenizer, [1])) == " Bör Bär"


def test_a_tokenizer_in_a_newer_format_is_named():
    with pytest.raises(SpirulaError, match="cannot load this model's tokenizer"):
        decode([1], json.dumps(WORDS | {"version": "99.0"}), [])
