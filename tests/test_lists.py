"""Lists and tables as people and spreadsheets save them."""

import io
import os

import pytest

from steadyfs._prewarm.lists import ListError, PathList

from .support import command, report, write

NAMES = ["cats/a b.jpg", "cats/é.jpg", "dogs/c.png"]
A, B, C = NAMES


@pytest.fixture
def read(source):
    for name in NAMES:
        write(source / name, b"data")

    def read(text, column=None):
        file = io.BufferedReader(io.BytesIO(text if isinstance(text, bytes) else text.encode()))
        return list(PathList("list", source.as_posix(), column, print).read(file))

    return read


SAVED = {
    "as it is": lambda text: text,
    "no last newline": str.rstrip,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n\n" + text.replace("\n", "\n  \n"),
    "a title": lambda text: "Training set, exported 2024-01-02\n\n" + text,
    "backslashes": lambda text: text.replace("/", "\\"),
    "stray spaces": lambda text: text.replace("\n", "  \n"),
}
TABLES = [
    (f"{A}\n{B}\n{C}\n", None),
    (f'path\n"{A}"\n{B}\n# a comment\n{C}\n', None),
    (f"Path\n{A}\n{B}\n{C}\n", "path"),
    (f'id,PATH,label\n1,{A},"x,\ny"\n2,"{B}",y\n,,\n3,{C},z\n', "path"),
    (f"sep=;\nid;path;score\n1;{A};0,5\n2;{B};0,7\n3;{C};1\n", "Path"),
    (f"# path,label\n{A},1\n{B},2\n{C},3\n", "path"),
    (f"id, path\n1, {A}\n2, {B}\n3, {C}\n", "path"),
    (f"id\tpath\n1\t{A}\n2\t{B}\n3\t{C}\n", "2"),
    (f"{A};0,5\n{B};0,7\n{C};1,0\n", "1"),
    (f"{A} 0\n{B} 1\n{C} 2\n", "1"),
    (f"{A} 0 7\n{B} 1\n{C} 2 3 0.5\n", "1"),
    (f"0 {A}\n1 {B}\n2 {C}\n", "2"),
]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("text", "column"), TABLES, ids=range(len(TABLES)))
def test_the_same_paths_however_it_was_saved(read, text, column, saved):
    names = read(SAVED[saved](text), column)
    if os.name == "nt":  # where these spellings name the same files
        names = [name.replace("\\", "/").rstrip() for name in names]
    assert names == NAMES


def test_a_caption_that_opens_a_quote_hides_no_rows_of_a_tab_separated_file(read):
    assert read(f'path\ttext\n{A}\t"Hi there\n"{B}"\tx\n{C}\ty\n', "path") == NAMES


def test_a_first_file_that_is_missing_is_not_taken_for_a_title(read):
    assert read(f"cats/gone away.jpg\n{A}\n") == ["cats/gone away.jpg", A]
    assert read(f"gone.gif\n{A}\n") == ["gone.gif", A]
    assert read("birds\ncats\ndogs\n") == ["birds", "cats", "dogs"]
    assert read("My classes\nFolder\ncats\ndogs\n") == ["cats", "dogs"]


def test_an_empty_list_is_reported(read, capsys):
    assert read("\n\n") == []
    assert "holds no paths" in capsys.readouterr().out


def test_a_row_without_its_path_is_reported(read, capsys):
    assert read(f"id,path\n1,{A}\nTotal\n", "path") == [A]
    assert "nothing in that column: Total" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        (f"id,path\n1,{A}\n2,{B}\n", None, "--column 2"),
        (f"{B} 0\n{C} 1\n", None, "--column 1"),
        (f"id,file\n1,{A}\n", "path", 'no column named "path"; it begins with: id,file'),
        (f"path,path\n{A},{B}\n", "path", "several columns"),
        (f"1,{B}\n", "7", "no column 7"),
        (f"1,{A}\n", "0", "from 1"),
        (f"{A}\n".encode("utf-16"), None, "UTF-16"),
        pytest.param("x" * 2**21, None, "million", id="long line"),
        pytest.param("\0" + "x" * 2**21, None, "million", id="long name"),
        pytest.param(f'path,n\n{A},1\n"' + "x\n" * 9, "path", "never closed", id="open quote"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(read, text, column, words):
    with pytest.raises(ListError, match=words):
        read(text, column)


def test_through_the_command(cached, read, tmp_path):
    table = write(tmp_path / "list.csv", f"My data\r\n{B};1\r\ncats;2\r\n{cached / C};3\r\n".encode("utf-8-sig"))
    done = report("prewarm", "--from-file", table, "--column", "1", "--root", cached)
    assert (done["fetched"], done["failed"]) == (3, 0)
    assert "--root" in command("prewarm", "--from-file", "-", input=f"{A}\n", expect=2).stderr
    assert "absolute" in command("prewarm", "--from-file", "-", "--root", cached, input=f"/{C}", expect=2).stderr
    assert "one pattern" in command("prewarm", cached, "--include", "*.jpg,*.png", expect=2).stderr
    excel = write(tmp_path / "excel.csv", f"{A}\n{B}\n".encode("cp1252"))
    assert "UTF-8" in command("prewarm", "--from-file", excel, "--root", cached, expect=1).stderr
