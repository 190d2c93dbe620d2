"""A token works however a clipboard or an editor dressed it."""

import pytest

import paramserver
from paramserver.checkpoint.run_directory import RunDir
from paramserver.protocol.transport.keys import clean_token

PASTED = [
    "\ufeffabc123",
    '"abc123"',
    " 'ABC123'\r\n",
    "\u201cabc123\u201d",
    "`abc123`",
    "abc\u200b123\u2060",
    'abc123"',
]


@pytest.mark.parametrize("pasted", PASTED)
def test_marks_and_quotes_are_no_part_of_a_token(pasted):
    assert clean_token(pasted) == "abc123"


@pytest.mark.parametrize("token", ['""', "\u200b", "it's-mine", 'a"b', "пароль"])
def test_any_text_is_still_a_token_of_its_own(token):
    assert clean_token(token) == token


def test_a_token_file_that_an_editor_saved(tmp_path):
    directory = RunDir(tmp_path)
    (tmp_path / "token").write_bytes("abc123\r\n".encode("utf-8-sig"))
    assert directory.token(None) == "abc123"
    (tmp_path / "token").write_bytes("abc123".encode("utf-16"))
    with pytest.raises(paramserver.Error, match="not UTF-8"):
        directory.token(None)
    directory.close()
