import csv
import os

import numpy as np
import pytest

from imgclf.errors import UserError
from imgclf.runs.tables import read_table, write_table


def read_raw_csv(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))


def test_write_table_escapes_formulas_but_not_numbers(tmp_path):
    formulas = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", "\r=1", "  =1"]
    write_table(tmp_path / "table.csv", ["=head"], [formulas, [-1, -0.5, "-1", "+2.5", None, np.array([1e-9, 0.25])]])
    assert read_raw_csv(tmp_path / "table.csv") == [
        ["'=head"],
        ["'" + formula for formula in formulas],
        ["-1", "-0.5", "-1", "+2.5", "", "1e-09", "0.25"],
    ]


def test_table_round_trips_arbitrary_text(tmp_path):
    rng = np.random.default_rng(0)
    alphabet = list("'=+-@\t\r\n\",; 1aé猫")
    rows = [["".join(rng.choice(alphabet, rng.integers(5))) for _ in range(2)] for _ in range(3000)]
    write_table(tmp_path / "table.csv", ["'=a", "-b"], rows)
    assert list(read_table(tmp_path / "table.csv")) == [{"'=a": first, "-b": second} for first, second in rows]


def test_write_table_escapes_undecodable_file_name(tmp_path):
    write_table(tmp_path / "table.csv", ["path"], [["caf\udce9.png"]])
    assert (tmp_path / "table.csv").read_text() == "path\ncaf\\udce9.png\n"


def test_write_table_streams_rows_to_stdout(capsys):
    def generate_rows():
        yield [1]
        assert capsys.readouterr().out == "n\n1\n"
        yield [2]

    write_table(None, ["n"], generate_rows())
    assert capsys.readouterr().out == "2\n"


def test_failed_write_preserves_existing_file(tmp_path):
    (tmp_path / "table.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_table(tmp_path / "table.csv", ["n"], ([1 / divisor] for divisor in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["missing/table.csv", "."])
def test_unwritable_path_raises_user_error(tmp_path, name):
    with pytest.raises(UserError, match=f"Cannot write {tmp_path / name} "):
        write_table(tmp_path / name, ["n"], [])


def test_write_table_does_not_replace_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    read_descriptor = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_table(tmp_path / "pipe", ["n"], [[1]])
    assert os.read(read_descriptor, 100) == b"n\n1\n"
    os.close(read_descriptor)
