import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorq
from tensorq import Ragged
from tensorq_worker.model.protocol import StepError
from tests.support.models import Function, spec

A, B = np.arange(30.0), np.arange(30.0) * 100
BOTH = np.stack([A, B], axis=1)
CSV = "a,b\n" + "".join(f"{a},{b}\n" for a, b in BOTH)
WRITERS = {
    "rows.npy": lambda path: np.save(path, BOTH),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(BOTH.astype(">f4"))),
    "fields.npy": lambda path: np.save(path, np.rec.fromarrays([A, B], names="a,b")),
    "named.npz": lambda path: np.savez(path, other=A, x=BOTH),
    "packed.npz": lambda path: np.savez_compressed(path, a=A, b=B),
    "flat.parquet": lambda path: pq.write_table(
        pa.table({"a": A, "b": B}), path, row_group_size=11
    ),
    "lists.parquet": lambda path: pq.write_table(pa.table({"X": BOTH.tolist()}), path),
    "t.csv": lambda path: path.write_text(CSV),
    "t.CSV.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "t.jsonl": lambda path: path.write_text("\n".join(json.dumps({"x": r}) for r in BOTH.tolist())),
    "bare.jsonl": lambda path: path.write_text("\r\n\r\n".join(map(json.dumps, BOTH.tolist()))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_each_row_once(serve, weigher, score, tmp_path, small_chunks, name):
    serve(weigher, max_batch_size=4)
    WRITERS[name](tmp_path / name)
    expected = {"row": [*range(30)], "y": [*A + 10 * B], "version": [1] * 30, "error": [None] * 30}
    assert score(name) == expected


def test_tfrecord_rows_are_bytes_and_a_bad_one_fails_alone(serve, score):
    def lengths(x):
        if b"bad" in x:
            raise StepError("not an Example")
        return {"y": np.array(list(map(len, x)))}

    serve(Function(lengths, {"x": spec(None, dtype="bytes")}, {"y": spec(None, dtype="int64")}))
    records = [b"a\0", b"", b"bad", b"four"]
    content = b"".join(struct.pack("<QI", len(r), 0) + r + b"\0" * 4 for r in records)
    out = score("t.tfrecord", content)
    assert (out["y"], out["error"]) == ([2, 0, None, 4], [None, None, "not an Example", None])
    with pytest.raises(tensorq.InvalidInput, match="damaged at byte 53"):
        score("cut.tfrecord", content[:-1])


def test_columns_go_by_name_and_the_key_is_carried(serve, score):
    def function(n, words):
        return {
            "row": Ragged(words.values * np.repeat(n, np.diff(words.row_splits)), words.row_splits)
        }

    ragged = spec(None, None, dtype="int64", ragged=True)
    serve(Function(function, {"n": spec(None, dtype="int64"), "words": ragged}, {"row": ragged}))
    lines = [
        '{"id": "a", "Words": [1, 2], "n": 2}',
        "{oops",
        '{"id": 7, "words": [], "n": 1}',
        '{"n": 1}',
    ]
    out = score("t.jsonl", "\n".join(lines), key="ID")
    assert (out["id"], out["output_row"]) == (["a", None, "7", None], [[2, 4], None, [], None])
    assert "not valid JSON" in out["error"][1]
    assert "no value in column 'Words'" in out["error"][3]


def test_rows_that_affect_each_other_are_sent_one_by_one(serve, score):
    serve(Function(lambda x: {"y": x / x.sum()}), batching="auto", warm_up=True)
    assert score("t.csv", "x\n2\n3\n4\n")["y"] == [[1], [1], [1]]


def test_a_flat_row_takes_a_fixed_shape(serve, score):
    serve(Function(lambda x: {"y": x.T}, {"x": spec(2, 1)}, {"y": spec(1, 2)}))
    assert score("t.csv", "a,b\n1,2\n3,4\n")["y"] == [[1, 2], [3, 4]]


def test_a_part_in_which_all_rows_failed_has_the_same_schema(
    serve, weigher, score, tmp_path, small_chunks
):
    serve(weigher)
    pq.write_table(
        pa.table({"k": range(9), "a": [None] * 7 + [1, 2], "b": [1] * 9}), tmp_path / "t.parquet"
    )
    with pytest.raises(tensorq.InvalidInput, match="none of its first 7"):
        score("t.parquet", key="k")
    pq.write_table(
        pa.table({"k": range(9), "a": [1] * 7 + [None] * 2, "b": [1] * 9}), tmp_path / "t.parquet"
    )
    out = score("t.parquet", key="k")
    assert (out["k"], out["y"]) == ([*range(9)], [11] * 7 + [None] * 2)


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1.5,2\n3,0.25\n",
        "a;b\n1,5;2\n3;0,25\n",
        "a\tb\n1,5\t2\n3\t0,25",
        'a,b\n"1,5",2\n3,"0,25"\n',
        "\ufeffa,b\r\n1.5,2\r\n3,0.25\r\n",
        "a,b\r1.5,2\r3,0.25\r",
        "\na,b\n\n1.5,2\n,\n3,0.25\n\n",
        "Scores, Q3 2026, final\n\na,b\n1.5,2\n3,0.25\n",
        "Scores;\n;\nA;B\n1,5;2\n3;0,25\n",
        "sep=;\na;b\n1.5;2\n3;0.25\n",
        '"A", "B"\n 1.5 , 2\n"3",2.5e-1\n',
        "a,b,\n1.5,2,\n3,0.25,\n",
        ",a,b\n0,1.5,2\n1,3,0.25\n",
    ],
)
@pytest.mark.parametrize("columns", [None, ["a", "b"]])
def test_a_csv_file_as_people_save_it(serve, weigher, score, content, columns):
    serve(weigher)
    assert score("t.csv", content, columns=columns)["y"] == [21.5, 5.5]


@pytest.mark.parametrize(
    ("content", "cause", "remedy"),
    [
        ("a;b\n1.234;2\n", "1.234 may have a decimal mark or a thousands mark", {"decimal": "."}),
        ("0,1\n1.234,2\n", "is a header", {"header": True}),
        ("a,2\n1.234,2\n", "is a header", {"header": True}),
        ("id,a,b\n7,1.234,2\n", r"a row has shape \(3\)", {"key": "id"}),
        ("a,b\n1.234,2\n".encode("utf-16"), "not UTF-8", None),
        ('a,b\n"1,2\n3,4\n', "quote is never closed", None),
        ('a\tb\n1\t"2\n3\t4\n5\tsaid "6\n', "expected after", None),
        ("7\nx\n1\n", "may be a title or a row", None),
        ("a,a\n1,2\n", "more than one column 'a'", None),
        ("a,b\n", "no rows", None),
        ("", "empty", None),
    ],
)
def test_an_unclear_csv_file_is_refused_with_its_cause(
    serve, weigher, score, content, cause, remedy
):
    serve(weigher)
    with pytest.raises(tensorq.InvalidInput, match=cause):
        score("t.csv", content)
    assert not remedy or score("t.csv", **remedy)["y"] == [pytest.approx(21.234)]


def test_a_bad_cell_fails_its_row_only(serve, weigher, score):
    serve(weigher)
    out = score("t.csv", '1.5,2\nn/a,2\n1_0,2\n"1,000",2\n,2\n3\n1,2,3\n1e99,2\n4,5\n')
    assert out["y"] == [21.5, *[None] * 7, 54]
    assert out["error"][1] == "'n/a' in column '1' is no float32"


def test_text_keeps_its_quotes_commas_and_lines(serve, score, small_chunks):
    text = spec(None, dtype="bytes")
    serve(Function(lambda text: {"y": text}, {"text": text}, {"y": text}))
    out = score("t.csv", "id,Text\n" + '007,"a, ""b""\r\nc"\n=1+1,5" é\n' * 5, key="id")
    assert (out["id"], out["y"]) == (["007", "=1+1"] * 5, [b'a, "b"\r\nc', '5" é'.encode()] * 5)


def test_pickles_are_never_loaded(serve, score, tmp_path):
    serve()
    np.save(tmp_path / "t.npy", np.array([{}], object))
    with pytest.raises(tensorq.InvalidInput, match="pickled"):
        score("t.npy")
