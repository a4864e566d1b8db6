import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_aot import TableError
from dg_aot.plan.config import Config
from dg_aot.plan.problem import H100, M_BUCKETS, Signature
from dg_aot.plan.table import Shape, format_table
from dg_aot.plan.tuned import read_tables

CLEAN = 'version = 1\n\n[[shape]]\nname = "o_proj"\nn = 7168\nk = 16384\nm = [1, 64]\n'


def read(tmp_path, content):
    path = tmp_path / "table.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tables([path])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("n =", "N =").replace("[shape]", "[Shape]"),
        CLEAN.replace("7168", '"7168"').replace("16384", "16384.0"),
        CLEAN + CLEAN.partition("\n")[2],
        CLEAN + 'op = "GEMM"\nout_dtype = "float32"\n# gpu = "a comment"',
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content).shapes == [Shape("gemm", 7168, 16384, (8, 64), "o_proj")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "no version"),
        ("version = 1", "version = 2", "upgrade"),
        ("name", "nmae", "shape 1: unknown key 'nmae'; did you mean 'name'"),
        ("n = 7168", "", r"shape 1 \('o_proj'\): 'n' is missing"),
        ("7168", "0", "o_proj.*n is 0"),
        ("7168", "71.5", "o_proj.*n is 71.5"),
        ("7168", "true", "o_proj.*n is True"),
        ("7168", "9" * 12, "o_proj.*may pass"),
        ("16384", "100", "o_proj.*multiple of 16"),
        ("[1, 64]", "[]", "o_proj.*m is empty"),
        ("[1, 64]", '[1]\nop = "maskd"', "did you mean 'masked'"),
        ("[[shape]]", "[shape]", r"\[\[shape\]\]"),
        ("7168", "7168 7168", "not valid TOML.*line 5"),
    ],
)
def test_a_bad_table_names_the_file_the_entry_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(TableError, match=f"table.toml: .*{message}"):
        read(tmp_path, CLEAN.replace(old, new))


def test_limits(tmp_path):
    def table(count):
        return "version = 1\n" + "".join(f"[[shape]]\nn={n + 1}\nk=16\n" for n in range(count))

    started = time.process_time()
    assert len(read(tmp_path, table(1000)).shapes) == 1000
    for content, message in (table(10_001), "limit of 10000"), (CLEAN + "#" * 2**20, "1 MB"):
        with pytest.raises(TableError, match=message):
            read(tmp_path, content)
    assert time.process_time() - started < 2


@given(name=st.text(), buckets=st.sets(st.sampled_from(M_BUCKETS), min_size=1))
def test_any_name_survives_printing(tmp_path, name, buckets):
    shapes = [Shape("masked", 5, 16, tuple(sorted(buckets)), name)]
    assert read(tmp_path, format_table(shapes)).shapes == shapes


TUNED = """version = 1
gpu = "NVIDIA H100 80GB HBM3"
sms = 132

[[shape]]
op = "gemm"
n = 576
k = 512
m.16 = "m16n64-w1-s6-k2-swap-overlap-half"
"""


def test_version_1_of_a_tuned_table(tmp_path):
    config = Config(16, 64, 1, 6, split_k=2, swap=True, overlap=True, ctas_per_sm=2)
    expected = [(H100, {Signature("gemm", 576, 512, 16): config})]
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/h100.toml").write_bytes(TUNED.encode("utf-8-sig"))
    assert read(tmp_path, CLEAN).tuned == read_tables([tmp_path]).tuned == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("m16n64", "m16n64;", "is no config"),
        ("-s6", "-s24", "shared memory"),
        ("-k2", "-k8", "K has only 4 blocks"),
        ("m16n64-w1-s6-k2-swap-overlap-half", "m256n128-w2-s3", "contiguous"),
    ],
)
def test_a_bad_tuned_table(tmp_path, old, new, message):
    with pytest.raises(TableError, match=f"shape 1: m: .*{message}"):
        read(tmp_path, TUNED.replace(old, new).replace("gemm", "contiguous"))
