"""Lists and tables as people and spreadsheets save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import sys
import tarfile
import zipfile

import pytest

from steadyfs._prewarm import json_lists, parquet_lists
from steadyfs._prewarm.cells import ListError
from steadyfs._prewarm.lists import ListOptions, PathList

from .support import command, encoded, make_files, picture, report, write

NAMES = ["cats/a b.jpg", "cats/é.jpg", "dogs/c.png"]
A, B, C = NAMES


@pytest.fixture
def read(source):
    for name in NAMES:
        write(source / name, b"data")

    def read(text, column=None, name="list", root=source, **options):
        file = io.BufferedReader(io.BytesIO(text if isinstance(text, bytes) else text.encode()))
        how = ListOptions(root=root and root.as_posix(), column=column, **options)
        return list(PathList(str(name), how, print).read(file))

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
COCO = {
    "info": {"year": 2017},
    "licenses": [{"id": 1, "name": "CC"}],
    "images": [{"id": 9 - number, "file_name": name} for number, name in enumerate(NAMES)],
    "annotations": [{"image_id": 7, "segmentation": [[1.5, 2.5]], "bbox": [1, 2, 3, 4]}],
}
PANOPTIC = {**COCO, "annotations": [{"image_id": 7, "file_name": "7.png"}]}
JSON = {
    "COCO": (json.dumps(COCO), "file_name"),
    "indented COCO": (json.dumps(COCO, indent=2), "file_name"),
    "panoptic COCO": (json.dumps(PANOPTIC), "images.file_name"),
    "a key that COCO has for outlines": (json.dumps({"segmentation": NAMES}), "segmentation"),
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


@pytest.mark.parametrize("groups", [[[A] * 30] * 2, {f"{number}.jpg": 0 for number in range(60)}])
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
        (f"// COCO\n{json.dumps(COCO)}", "file_name", "text above its JSON"),
        ("\n", "path", "is empty"),
        ("", "1", "is empty"),
        (f"// my paths\n{json.dumps(NAMES)}", None, "text above its JSON"),
        pytest.param((",".join(NAMES * 3) + "\n") * 2, None, "many paths on a line", id="wrapped"),
        (json.dumps(NAMES), "2", "leave out --column"),
        (json.dumps(OBJECTS), None, 'give --column .*"Path"'),
        (json.dumps(OBJECTS), "file", 'no column "file"'),
        (json.dumps([{"id": 0.5}]), "id", "type float where a path should be"),
        (json.dumps(COCO), None, 'give --column .*"file_name"'),
        (json.dumps(COCO), "path", 'no column "path".*"file_name"'),
        (json.dumps(PANOPTIC), "file_name", "--column images.file_name --column annotations.file_name$"),
        (json.dumps({**COCO, "file_name": A}), "file_name", "several places"),
        (f'{{"train": ["{A}"], "train": ["{B}"]}}', "train", '"train" twice'),
        (f"id,path\n1,{A}\n2;{B}\n", "path", f"{B} outside that column"),
        (json_lines([{"path": A}, {"file": B}]), "path", f"{B} outside that column"),
        (json_lines([{"path": A}, [{"path": B}]]), "path", f"{B} outside that column"),
        (json.dumps({"images": [{"path": A}, {"file": B}]}), "path", f"{B} outside that column"),
        pytest.param("x" * 20_000, None, "name of over 16,384 characters", id="not a name"),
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
    assert "absolute" in command("prewarm", "--from-file", "-", "--root", cached, input="/gone.jpg", expect=2).stderr
    assert "one pattern" in command("prewarm", cached, "--include", "*.jpg,*.png", expect=2).stderr
    excel = write(tmp_path / "excel.csv", f"{A}\n{B}\n".encode("cp1252"))
    assert "UTF-8" in command("prewarm", "--from-file", excel, "--root", cached, expect=1).stderr


def parquet(columns, **options):
    pyarrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("columns", "column"),
    [
        ({"path": NAMES}, None),
        ({"label": [0, 1, 2], "Path": NAMES}, "path"),
        ({"label": [0, 1, 2], "path": NAMES}, "2"),
        ({"frames": [[A, B], None, [], [C]]}, "frames"),
        ({"image": [{"bytes": b"x", "path": name} for name in NAMES]}, "image.path"),
    ],
)
def test_parquet(read, columns, column, pack):
    assert read(pack(parquet(columns, row_group_size=2)), column) == NAMES


@pytest.mark.parametrize(
    ("column", "end", "words"),
    [
        (None, None, "give --column; its columns are: path, data"),
        ("file", None, 'no column named "file"; its columns are'),
        ("data", None, "type bytes where a path should be$"),
        ("path", -20, "not valid parquet"),
    ],
)
def test_parquet_is_refused_with_the_cause(read, column, end, words):
    with pytest.raises(ListError, match=words):
        read(parquet({"path": [A], "data": [b"\1"]})[:end], column)


def test_only_parquet_that_must_be_held_in_memory_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(parquet_lists, "_LARGEST_IN_MEMORY", 100)
    assert read(parquet({"path": NAMES})) == NAMES
    with pytest.raises(ListError, match="give it as a plain file"):
        read(gzip.compress(parquet({"path": NAMES})))


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ListError, match="pip install pyarrow"):
        read(b"PAR1\x15\4")


@pytest.mark.parametrize(("text", "column"), [*TABLES[:4], *JSON.values(), ("\0".join(NAMES), None)], ids=lambda _: "")
def test_gzip_in_several_members(read, text, column):
    data = text.encode()
    assert read(gzip.compress(data[:3]) + gzip.compress(data[3:]), column) == NAMES


def test_damaged_gzip_is_not_taken_for_a_shorter_list(read):
    whole = gzip.compress(f"{A}\n".encode() * 50_000)
    for damaged in [whole[:-4], whole[:-8] + bytes(8), whole[:10] + b"\xff" * 20]:
        with pytest.raises(ListError, match="damaged or cut short"):
            read(damaged)


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("list.txt", A)
    return file.getvalue()


OTHER_FORMATS = {
    "bzip2": bz2.compress(A.encode()),
    "xz": lzma.compress(A.encode()),
    "zip": zipped(),
    "tar": tarfile.TarInfo(C).tobuf(),
    "pickle": pickle.dumps(NAMES),
    "image": encoded(picture()),
    "XML": f"<annotation>\n<filename>{A}</filename></annotation>".encode(),
    "LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "UTF-16": "cats\\a b.jpg\n".encode("utf-16-le"),
    "binary": random.Random(0).randbytes(2000),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", OTHER_FORMATS)
def test_another_format_is_refused_by_name_and_not_shown(read, kind, pack):
    with pytest.raises(ListError, match=f"^list is [^;]*{kind}[^;]*; save the paths as [\\w ,-]+$"):
        read(pack(OTHER_FORMATS[kind]))


def test_yaml_is_not_taken_for_a_table(read):
    with pytest.raises(ListError, match="is YAML"):
        read("train: cats\n", "2", name="data.yaml")


@pytest.mark.parametrize("indent", [None, 2])
def test_json_past_the_limit_is_refused(read, monkeypatch, indent):
    monkeypatch.setattr(json_lists, "_LONGEST_VALUE", 1_100_000)
    with pytest.raises(ListError, match="save its rows as JSON Lines"):
        read(json.dumps(NAMES * 25_000, indent=indent))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("11\n12\n", None),
        ("11.jpg\n12\n", None),
        ("11 -1\n12  1\n", "1"),
        ("image_id,label\n11,cats\n12,dogs\n", "1"),
        ("id\n11\n12\n", "id"),
        ("[11, 12]", None),
        (json_lines([{"id": 11}, {"id": 12}]), "id"),
    ],
)
def test_bare_ids_get_the_suffix(read, source, text, column):
    write(source / "11.jpg", b"data")
    write(source / "12.jpg", b"data")
    assert read(text, column, suffix=".jpg") == ["11.jpg", "12.jpg"]


def test_a_first_id_that_is_missing_is_not_taken_for_a_title(read, source):
    write(source / "1.2.jpg", b"data")
    assert read("gone\n1.2\n", suffix=".jpg") == ["gone.jpg", "1.2.jpg"]


def same_files(paths, folder):
    return list(map(os.path.normpath, paths)) == [str(folder / name) for name in NAMES]


def test_a_leading_slash_may_stand_for_the_root(read, source):
    assert same_files(read(f"/{A} 0\n/{B} 1\n/{C} 2\n", "1"), source)


@pytest.mark.skipif(os.name == "nt", reason="absolute names begin with a drive")
def test_a_leading_slash_is_refused_if_both_readings_name_files(read, source):
    assert read(f"{source / A}\n") == [str(source / A)]
    write(source / source.relative_to("/") / A, b"other")
    with pytest.raises(ListError, match="remove the leading slashes"):
        read(f"{source / A}\n")


DOTTED = "".join(f"./{name}\n" for name in NAMES)


def test_a_leading_dot_may_stand_for_the_folder_of_the_list(read, source, tmp_path, monkeypatch):
    assert same_files(read(DOTTED, name=source / "train.txt", root=None), source)
    monkeypatch.chdir(source)
    assert read(DOTTED, name=source / "train.txt", root=None) == DOTTED.splitlines()
    assert read(DOTTED, name=tmp_path / "train.txt", root=None) == DOTTED.splitlines()


def test_a_leading_dot_needs_a_root_if_both_readings_name_files(read, source, tmp_path, monkeypatch):
    write(tmp_path / "other" / A, b"other")
    monkeypatch.chdir(source)
    with pytest.raises(ListError, match="as --root"):
        read(DOTTED, name=tmp_path / "other" / "train.txt", root=None)
    assert read(DOTTED, name=tmp_path / "other" / "train.txt") == DOTTED.splitlines()


def test_a_row_may_lack_a_mask_or_hold_another_kind_of_file(read):
    assert read(f"image,mask\n{A},{B}\n{B},\n", "mask") == [B]
    assert read(json_lines([{"image": A, "mask": B}, {"image": B}, {"drawing": C}]), "mask") == [B]


def test_many_rows_without_a_path_are_counted(read, capsys):
    assert read(f"id,path\n1,{A}\n" + "2,\n" * 500, "path") == [A]
    notes = capsys.readouterr().out.splitlines()
    assert len(notes) == 11
    assert "500" in notes[-1]


def test_a_share_is_refused_where_paths_and_rows_do_not_line_up(read):
    assert read(json.dumps({"train": NAMES}), "train", one_path_a_row=True) == NAMES
    assert read(f"id,path\n1,{A}\nTotal\n", "path", one_path_a_row=True) == [A]
    with pytest.raises(ListError, match="a row with no path"):
        read(f"id,path\n1,\n2,{A}\n", "path", one_path_a_row=True)
    with pytest.raises(ListError, match="a row with several paths"):
        read(json_lines([{"path": [A, B]}, {"path": [C]}]), "path", one_path_a_row=True)


def test_each_suffix_is_fetched_for_a_parquet_list_on_the_source(cached, read):
    write(cached / "dogs/c.xml", b"data")
    listing = write(cached / "ids.parquet", parquet({"id": ["/dogs/c"]}))
    arguments = ["prewarm", "--from-file", listing, "--root", cached]
    assert report(*arguments, "--suffix", ".png", "--suffix", ".xml")["fetched"] == 2


def test_a_list_that_matches_nothing_gets_a_short_message_with_advice(cached):
    message = command("prewarm", "--from-file", "-", "--root", cached, input="word/" * 500 + "x", expect=2).stderr
    assert "--suffix" in message
    assert len(message) < 600
