"""Tables as people save them, and the columns that are not request fields."""

import datetime
import decimal
import io
import json
import logging
import sys
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.inputs.columns import InputColumns
from omnirun.jobs.inputs.items import InputFile
from omnirun.request.request import given_fields

CLEAN = 'id,text,label\n007,"One, two\nthree",1.50\nNA,null,\n'
WORKBOOK = Path(__file__).parents[2] / "data" / "lines.xlsx"


@pytest.fixture
def read(tmp_path):
    """Saves a file. Gives each item's fields or its error, with its metadata."""

    def run(name, content, quoted=None, **columns):
        path = tmp_path / name
        if isinstance(content, pyarrow.Table):
            pyarrow.parquet.write_table(content, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = []
        for item in InputFile(str(path), InputColumns.from_config(columns), quoted):
            failed = isinstance(item.request, RequestError)
            rows.append((item.explain(str(item.request)) if failed else given_fields(item.request), item.metadata))
        return rows

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", 'id;text;label\n007;"One, two\nthree";1.50\nNA;null;\n'),
        ("a.csv", 'sep=|\nid|text|label\n007|"One, two\nthree"|1.50\nNA|null|\n'),
        ("a.csv", '\n,,\n ID ,Text ,label,\n\n007,"One, two\nthree",1.50,\n  \nNA,null,,\n,,,\n'),
        ("a.csv", 'id, text, label\n007, "One, two\nthree", 1.50\nNA, null, \n'),
        ("a.tsv", 'id\ttext\tlabel\n007\t"One, two\nthree"\t1.50\nNA\tnull\t'),
        ("a.tsv", '"id"\t"text"\t"label"\n"007"\t"One, two\nthree"\t"1.50"\n"NA"\t"null"\t""\n'),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", ("\ufeff" + CLEAN.replace("\n", "\r")).encode("utf-16-be")),
        ("a.csv", "My survey,,\n\n" + CLEAN),
        ("a.csv", 'Messages\n"Best" of 2024, by day, by name\nExported:,2024,UTC\n' + CLEAN),
        ("a.csv", 'id,text,label\n007,"One, two\nthree",1.50\n\ufeffid,text,label\nNA,null,\n'),
        ("a.csv", 'Survey\nid,text,label\n007,"One, two\nthree",1.50\nSurvey\nLabel,ID,Text\n,NA,null\n'),
        ("a.csv", 'sep=;\nid;text;label\n007;"One, two\nthree";1.50\nsep=;\nid;text;label\nNA;null;\n'),
        ("a.tsv", 'Survey\nid\ttext\tlabel\n007\t"One, two\nthree"\t1.50\nNA\tnull\t'),
        ("a.txt", 'Survey\t\t\r\nID\tText\tlabel\r\n007\t"One, two\nthree"\t1.50\r\nNA\tnull\t'.encode("utf-16")),
        ("a.txt", CLEAN),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, name, content):
    assert read(name, content) == [
        ({"id": "007", "text": "One, two\nthree"}, {"label": "1.50"}),
        ({"id": "NA", "text": "null"}, {"label": ""}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,question,kind\n1,Hi,text\n2,Ho,audio\n", r"among \['id', 'question', 'kind'\]"),
        ("a.csv", "a,Hi\nid,text\nz,Ho\n", r"among \['a', 'Hi'\]"),
        ("a.csv", "word\napple\ntext\nzebra\n", r"among \['word'\]"),
        ("a.csv", CLEAN + "id,text,voice\n3,Hi,ryan\n", "line 5: this is a second header"),
        ("a.xlsx", CLEAN, "cannot be read as a workbook"),
        ("a.csv", "id;question\n1;Hi\n", r"among \['id', 'question'\].*input_columns.text="),
        ("a.csv", "text,label,label \nHi,1,2\n", "2 columns named 'label'"),
        ("a.csv", "text,max_token\nHi,1\n", "Did you mean 'max_tokens'.*input_columns.metadata=max_token"),
        ("a.csv", "Text,text\nHi,Ho\n", "unknown request field 'Text'"),
        ("a.csv", 'text,label\nHi,1\n"Ho,2\nHa,3\n', "line 3: a cell starts with a quote"),
        ("a.csv", "text\nCafé".encode("cp1252"), "not UTF-8.*line 2.*input_encoding=windows-1252"),
        ("a.csv", CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "text\n", "is empty"),
        ("a.parquet", CLEAN, "cannot be read as Parquet"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(name, content)


def test_a_bad_row_fails_alone_under_its_own_line(read):
    content = 'text,seed,\n"A\nB",1,\nHi, you,2,\nShort\ntext,seed,\nHi,3,stray\nHi,1.000,\nLast,5.0,\n'
    first, *errors, last = [row for row, _ in read("a.csv", content)]
    assert (first, last) == ({"text": "A\nB", "seed": 1}, {"text": "Last", "seed": 5})
    causes = "4: it has 4 cells", "5: it has 1 cells", "7: it has a value in column 3", "8: seed is"
    for error, cause in zip(errors, causes, strict=True):
        assert error.startswith(f"line {cause}")


def test_a_gap_in_an_only_column_keeps_its_place(read):
    assert [fields for fields, _ in read("a.csv", 'text\na\n""\n\nb\n')] == [{"text": "a"}, {}, {"text": "b"}]


def test_whole_ids_that_parquet_holds_as_floats(read):
    assert read("a.parquet", pyarrow.table({"id": [7.0], "text": ["a"]})) == [({"id": "7", "text": "a"}, {})]


def test_the_quotes_of_a_tsv_are_never_guessed(read):
    def texts(*cells, quoted=None):
        content = "text\tlabel\n" + "".join(f"{cell}\t0\n" for cell in cells)
        return [row["text"] for row, _ in read("a.tsv", content, quoted)]

    assert texts('"No," she said', '"Yes"', 'A 5" nail') == ['"No," she said', '"Yes"', 'A 5" nail']
    assert texts('"Never closed', "Next") == ['"Never closed', "Next"]
    assert texts('"She said ""no"""') == ['She said "no"']
    for cells in ['"Yes"'], ['"Opened', 'closed"']:
        with pytest.raises(ConfigError, match=r"line 2.*input_quoted"):
            texts(*cells)
        assert texts(*cells, quoted=False) == cells
    assert texts('"Yes"', quoted=True) == ["Yes"]


def test_cells_take_their_fields_types(read):
    long = " " + "x" * 200_000
    header = ",text,Max Tokens,top_p,raw,export,stop,voice,seed,logit_bias\n"
    [(fields, metadata)] = read("a.csv", header + f'0,{long}, 12 ,.5,TRUE,["hidden"], ,10,,"{{""5"": 1}}"\n')
    typed = {"max_tokens": 12, "top_p": 0.5, "raw": True, "export": ["hidden"], "logit_bias": {"5": 1}}
    assert (fields, metadata) == ({"text": long, "stop": " ", "voice": "10", **typed}, {"Unnamed: 0": "0"})
    for field, cell in ("raw", "maybe"), ("top_p", "1,500"), ("stop", "['a']"), ("seed", "1.2E+18"):
        [(error, metadata)] = read("a.csv", f"text;{field};label\nHi;{cell};x\n")
        assert (error.startswith(f"line 2: {field} is"), metadata) == (True, {"label": "x"})


def test_everyday_columns_are_carried_and_named_once_and_slips_are_errors(read, caplog):
    names = "label answer title score topic idx context source tokens text_en audio_path prompt speaker_id post"
    data = dict.fromkeys(names.split(), 1)
    with caplog.at_level(logging.INFO, "omnirun"):
        assert read("a.jsonl", f"{json.dumps({'text': 'Hi', **data})}\n" * 2) == [({"text": "Hi"}, data)] * 2
    assert [", ".join(data) in message for message in caplog.messages] == [True]
    for slip in "max_token", "temprature", "topK", "Seed", "maxTokens", "sotp":
        line = json.dumps({"text": "Hi", slip: 1})
        [(error, _)] = read("a.jsonl", line)
        assert f"unknown request field '{slip}'" in error
        assert read("a.jsonl", line, metadata=slip) == [({"text": "Hi"}, {slip: 1})]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_columns_are_mapped_to_fields_or_kept_from_them(read, name):
    row = {"question": "Why?", "text": "Because.", "split": "train", "id": "a/b"}
    contents = {
        "a.csv": f"{','.join(row)}\n{','.join(row.values())}",
        "a.jsonl": json.dumps(row),
        "a.parquet": pyarrow.Table.from_pylist([row]),
    }
    [(error, _)] = read(name, contents[name], text="question")
    assert "input_columns.metadata=id" in error
    for metadata in "split, id,question", "[split,id,question]", ["split", "id", "question"]:
        assert read(name, contents[name], text="question", metadata=metadata) == [({"text": "Why?"}, row)]
    with pytest.raises(ConfigError, match=r"unknown column 'questoin'\. Did you mean 'question'"):
        read(name, contents[name], text="questoin")


def test_a_tables_speed_and_sample_rate_are_fields_only_when_asked_for(read, caplog):
    content = "text,speed,Sample Rate\nHi,3.2,16000\n"
    with caplog.at_level(logging.INFO, "omnirun"):
        assert read("a.csv", content) == [({"text": "Hi"}, {"speed": "3.2", "Sample Rate": "16000"})]
    assert "add input_columns.speed=speed." in caplog.text
    assert "add 'input_columns.sample_rate=Sample Rate'." in caplog.text
    data = {"speed": 3.2, "sample_rate": 16_000}
    row = {"text": "Hi", **data}
    assert read("a.parquet", pyarrow.Table.from_pylist([row])) == [({"text": "Hi"}, data)]
    assert read("a.csv", content, speed="speed", sample_rate="Sample Rate") == [(row, {})]
    assert read("a.jsonl", json.dumps(row)) == [(row, {})]


def test_input_columns_that_could_have_no_effect_are_refused(read):
    with pytest.raises(ConfigError, match="no named columns"):
        read("a.txt", "Hi", text="question")
    with pytest.raises(ConfigError, match=r"Did you mean 'input_columns\.text'"):
        read("a.csv", CLEAN, txet="label")


def test_parquet_values_that_json_lacks_have_a_stated_form(read):
    table = pyarrow.table(
        {
            "text": ["Hi"],
            "max_tokens": [5.0],
            "temperature": [float("nan")],
            "export": [["hidden"]],
            "day": [datetime.date(2024, 2, 1)],
            "took": [datetime.timedelta(minutes=1)],
            "price": [decimal.Decimal("1.50")],
            "clip": [{"bytes": b"\xff", "levels": [float("nan"), float("-inf"), 0.5]}],
            "counts": pyarrow.array([[(1, 2)]], pyarrow.map_(pyarrow.int8(), pyarrow.int8())),
        }
    )
    [(fields, metadata)] = read("a.parquet", table)
    assert json.dumps(fields) == '{"text": "Hi", "max_tokens": 5, "export": ["hidden"]}'
    clip = {"bytes": "/w==", "levels": [None, "-inf", 0.5]}
    assert metadata == {"day": "2024-02-01", "took": 60, "price": "1.50", "clip": clip, "counts": {"1": 2}}
    [(error, _)] = read("a.parquet", table.rename_columns({"clip": "audio"}))
    assert error.startswith("row 1: audio holds bytes")
    assert "input_columns.metadata=audio" in error


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ConfigError, match=r"omnirun\[parquet\]"):
        read("a.parquet", b"")


def test_a_table_of_one_column_takes_whole_lines(read):
    content = 'My first try\ntext\nYes, we said,"no"\ntext, voice, and video\n"A, b"\n,,\nMy first try\n'
    texts = ['Yes, we said,"no"', "text, voice, and video", "A, b", "My first try"]
    assert read("a.csv", content) == [({"text": text}, {}) for text in texts]


def test_numbers_as_other_programs_write_them(read):
    fields = {"text": "1,5", "temperature": 0.7, "max_tokens": 5, "raw": True}
    assert read("a.csv", "text;temperature;max_tokens;raw;top_k\n1,5;0,7;5,0;true;NaN\n") == [(fields, {})]
    line = {"text": "1,5", "temperature": "0.7", "max_tokens": 5.0, "raw": "true", "mtp": {"top_k": "3"}, "stop": "[1]"}
    [(found, _)] = read("a.jsonl", json.dumps(line))
    assert json.dumps(found, sort_keys=True) == json.dumps(
        fields | {"mtp": {"top_k": 3}, "stop": "[1]"}, sort_keys=True
    )


def test_a_workbook_is_read_as_its_csv_would_be(read):
    first, second, third = read("a.xlsx", WORKBOOK.read_bytes())
    typed = {"max_tokens": 12, "top_p": 0.7, "raw": True}
    assert first == ({"id": "7", "text": "One, two\nthree", "voice": "ryan", **typed}, {"day": "2024-02-01"})
    assert second == ({"id": "008", "text": "1984", "voice": "ryan"}, {"day": ""})
    assert third == ("row 6: text is #N/A. Correct the cell's formula.", {"day": "#REF!"})


def test_an_opendocument_cell_that_is_merged_across_rows_applies_to_each(read):
    def cell(text, attributes=""):
        return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'

    def sheet(name, *rows):
        blank = '<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>'
        margin = '<table:table-cell table:number-columns-repeated="2"/>'
        filled = "".join(f"<table:table-row>{margin}{row}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}">{blank}{filled}</table:table>'

    covered = "<table:covered-table-cell/>"
    notes = sheet("Notes", cell("A") + cell("B", 'table:number-rows-spanned="4"'), cell("C") + covered)
    lines = sheet(
        "Lines",
        cell("text") + cell("voice"),
        cell("One") + cell("ryan", 'table:number-rows-spanned="2"'),
        cell("Two") + covered,
        cell("Three"),
    )
    names = " ".join(f'xmlns:{x}="urn:oasis:names:tc:opendocument:xmlns:{x}:1.0"' for x in ("office", "table", "text"))
    body = f"<office:body><office:spreadsheet>{notes}{lines}</office:spreadsheet></office:body>"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f"<office:document-content {names}>{body}</office:document-content>")
    expected = [{"text": "One", "voice": "ryan"}, {"text": "Two", "voice": "ryan"}, {"text": "Three"}]
    assert [fields for fields, _ in read("a.ods", file.getvalue())] == expected


def test_no_sheet_of_requests_is_left_out_in_silence(tmp_path):
    with zipfile.ZipFile(WORKBOOK) as original, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as copy:
        for name in original.namelist():
            copy.writestr(name, original.read(name).replace(b'state="hidden"', b'state="visible"'))
    with pytest.raises(ConfigError, match=r"on the sheets \['Lines', 'Old'\]"):
        InputFile(str(tmp_path / "a.xlsx"))


def test_the_weather_is_not_taken_for_a_sampling_temperature(read, caplog):
    reports = "text,Temperature\nCold.,1.5\nMild.,21.5\n"
    for content in reports, reports.replace("21.5", "-4"):
        with pytest.raises(ConfigError, match=r"line 3: Temperature is .*input_columns\.metadata=Temperature"):
            read("a.csv", content)
    [(error, _)] = read("a.jsonl", '{"text": "Mild.", "temperature": 21.5}')
    assert "input_columns.metadata=temperature" in error
    assert read("a.csv", reports, metadata="Temperature")[1] == ({"text": "Mild."}, {"Temperature": "21.5"})
    assert read("a.csv", reports, temperature="Temperature")[1] == ({"text": "Mild.", "temperature": 21.5}, {})
    with caplog.at_level(logging.INFO, "omnirun"):
        assert read("a.csv", "text,temperature,min_p\nHi,3,0.1\n")[0][0]["temperature"] == 3
    assert "Request fields: text, temperature, min_p." in caplog.text


def test_parquet_rows_do_not_gain_each_others_keys(read):
    def row(name, argument):
        schema = {"type": "object", "properties": {name: argument}}
        call = {"function": {"name": "f", "arguments": {name: "1"}}}
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        messages = [{"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": [tool], "json_schema": schema, "lexicon": {name: "x"}}

    rows = [row("city", {"type": "string", "default": None}), row("days", {"type": "integer", "minimum": 1})]
    assert read("a.parquet", pyarrow.Table.from_pylist(rows)) == [(fields, {}) for fields in rows]


def schema_of(**properties):
    return {"properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
OPTIONAL = {"anyOf": [TEXT, {"type": "null"}], "default": None}


@pytest.mark.parametrize(
    "schemas",
    [
        [schema_of(answer=TEXT), schema_of(reasoning=TEXT, answer=TEXT), schema_of(answer=TEXT, source=TEXT)],
        [schema_of(a=TEXT), {"properties": {"c": TEXT, "b": TEXT}, "required": ["b", "c"]}],
        [schema_of(unit=TEXT), schema_of(unit=OPTIONAL)],
        [schema_of(unit=TEXT), schema_of(unit={"const": None})],
        [schema_of(unit=TEXT | {"default": None}), schema_of(unit={"type": "integer", "default": None})],
        [{"type": "object", "required": []}, {"type": "object"}],
    ],
    ids=["reordered", "in order", "optional", "only null", "alike", "empty list"],
)
def test_a_schema_in_parquet_is_read_as_it_was_written(read, schemas):
    rows = [{"text": "Hi", "json_schema": schema} for schema in schemas]
    found = [fields for fields, _ in read("a.parquet", pyarrow.Table.from_pylist(rows))]
    assert json.dumps(found) == json.dumps(rows)


def test_parquets_json_type_keeps_each_rows_order_and_nulls(read):
    """This is how the datasets library stores objects that differ."""
    tools = ['{"b": 1, "a": null}', '{"a": 0.5, "b": "x"}', "{"]
    column = pyarrow.ListArray.from_arrays([0, 1, 2, 3], pyarrow.array(tools, pyarrow.json_()))
    first, second, error = [row for row, _ in read("a.parquet", pyarrow.table({"text": ["Hi"] * 3, "tools": column}))]
    assert [json.dumps(row["tools"][0]) for row in (first, second)] == tools[:2]
    assert error.startswith("row 3: tools holds a value that is not valid JSON")


def test_a_tables_speaker_is_a_voice_only_when_asked_for(read, caplog):
    content = "text,speaker\nHi,p225\n"
    with caplog.at_level(logging.INFO, "omnirun"):
        assert read("a.csv", content) == [({"text": "Hi"}, {"speaker": "p225"})]
    assert "add input_columns.voice=speaker." in caplog.text
    assert read("a.csv", content, voice="speaker") == [({"text": "Hi", "voice": "p225"}, {})]
