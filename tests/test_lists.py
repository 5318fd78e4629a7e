"""Lists and tables as people and spreadsheets save them."""

import csv
import io
import json
import os

import pytest

from steadyfs._prewarm.lists import ListError, PathList

from .support import command, make_files, report, write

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
    (f'text\tpath\n"x\ny"\t{A}\n"x\ty"\t{B}\n"x ""y"""\t{C}\n', "path"),
    (f"path\ttags\n{A}\ttree, path, dog\n{B}\tx\n{C}\ty\n", "path"),
    (f'["x"]\t{A}\n["y"]\t{B}\n[]\t{C}\n', "2"),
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


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


CAPTIONS = ["two\nlines", "a\ttab", '"Hi', 'a 12"', "\n\n", "one\r\nfake.jpg\ttwo\tthree\n", '"', 'a\t"b"\nc']


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("at", range(3))
def test_a_tab_separated_file_as_csv_writers_quote_it(read, capsys, at, quoting):
    rows = [[*[caption] * at, name, *[caption] * (2 - at)] for caption in CAPTIONS for name in NAMES]
    header = ["path" if column == at else f"text{column}" for column in range(3)]
    options = {"dialect": "excel-tab", "quoting": quoting}
    assert read(table([header, *rows], **options), "path") == NAMES * len(CAPTIONS)
    assert read(table(rows, **options), str(at + 1)) == NAMES * len(CAPTIONS)
    assert capsys.readouterr().out == ""


def test_a_second_column_of_paths_is_not_taken_for_a_hidden_row(read):
    rows = [["id", "text", "path", "mask"], [1, "two\nlines", A, B], [2, "x", C, B]]
    assert read(table(rows, dialect="excel-tab"), "path") == [A, C]


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize(
    "text",
    [
        f'path|text\n{A}|"Hi\n{B}|x\n{C}|a 12"\n',
        f'text|path\n"Hi|{A}\na 12"|{B}\nx|{C}\n',
        f'a|path|b\nx|{A}|"Hi\na 12"|{B}|x\n"Hi|{C}|a 12"\n',
    ],
    ids=["after", "before", "around"],
)
def test_a_later_caption_that_ends_with_a_quote_hides_no_rows(read, text, separator):
    assert read(text.replace("|", separator), "path") == NAMES


def json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


OBJECTS = [{"id": 1, "Path": name} for name in NAMES]
JSON = {
    "one line": (json.dumps(NAMES), None),
    "indented": (json.dumps(NAMES, indent=2), None),
    "objects": (json.dumps(OBJECTS), "path"),
    "indented objects": (json.dumps(OBJECTS, indent=2), "path"),
    "pairs": (json.dumps(list(enumerate(NAMES))), "2"),
    "splits": (json.dumps({"val": [A], "train": NAMES}), "train"),
    "lines of objects": (json_lines(OBJECTS), "path"),
    "lines of pairs": (json_lines(enumerate(NAMES)), "2"),
    "lines of strings": (json_lines(NAMES), None),
}


@pytest.mark.parametrize("saved", ["as it is", "CRLF", "CR", "BOM", "blank rows"])
@pytest.mark.parametrize("form", JSON)
def test_json(read, form, saved):
    text, column = JSON[form]
    assert read(SAVED[saved](text), column) == NAMES


def test_json_may_have_over_a_million_characters_on_a_line(read):
    assert read(json.dumps(NAMES * 25_000)) == NAMES * 25_000


@pytest.mark.parametrize(
    "groups", [[[A] * 30] * 2, {"images": [{"file_name": A}]}, {f"{number}.jpg": 0 for number in range(60)}]
)
def test_json_that_holds_groups_gets_no_advice_to_take_a_column(read, groups):
    with pytest.raises(ListError, match="one flat array"):
        read(json.dumps(groups))


def test_a_json_item_without_its_path_is_reported(read, capsys):
    assert read(json_lines([{"path": None}, {"path": A}, {"id": 3}]), "path") == [A]
    assert capsys.readouterr().out.count("nothing in that column") == 2


@pytest.mark.parametrize("name", ["[2020] Bob's/a.jpg", "{1234}/a.jpg", "['a'].jpg"])
def test_a_name_that_begins_with_a_bracket_is_not_taken_for_json(read, source, name):
    write(source / name, b"data")
    assert read(f"{name}\n{A}\n") == [name, A]


def test_all_of_a_json_array_is_fetched(cached, tmp_path):
    listing = write(tmp_path / "list.json", json.dumps(list(make_files(cached, 60, 10))).encode())
    assert report("prewarm", "--from-file", listing, "--root", cached)["fetched"] == 60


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
        (f"{A},cats,{B}\n{B},cats,{C}\n", None, "in --column 1 --column 3$"),
        (",".join(NAMES), None, "on one line"),
        (",".join(NAMES), "2", "on one line"),
        (f"{B} {C} {B}\n", None, "on one line"),
        (f"gone.jpg;{B};lost.jpg", None, "on one line"),
        ("cats,dogs,cats", None, "on one line"),
        (f"// my paths\n{json.dumps(NAMES)}", None, "text above its JSON"),
        pytest.param((",".join(NAMES * 3) + "\n") * 2, None, "many paths on a line", id="wrapped"),
        (json.dumps(NAMES), "2", "leave out --column"),
        (json.dumps(OBJECTS), None, 'give --column .*"Path"'),
        (json.dumps(OBJECTS), "file", 'no column "file"'),
        (json.dumps(OBJECTS), "id", "has 1 where a path should be"),
        (json.dumps(NAMES)[:-1], None, "not valid JSON"),
        (json_lines(OBJECTS) + "{\n", "path", "not valid JSON .*line 4"),
        (str(NAMES), None, "Python printed"),
        (str(tuple(NAMES)), "2", "Python printed"),
        (f"[PosixPath('{B}'), PosixPath('{C}')]", None, "Python printed"),
        pytest.param("[" * 100_000, None, "nested", id="deep"),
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
