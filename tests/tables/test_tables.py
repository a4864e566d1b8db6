import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.users import public_folder, unprivileged

from dg_aot import TableError
from dg_aot.gpus import H100
from dg_aot.matmul.problem import M_BUCKETS, Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.tables.shapes import Shape, format_table
from dg_aot.tables.tuned import format_tuned, read_tables, read_tuned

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


def test_another_encoding_is_refused_with_the_fix(tmp_path):
    with pytest.raises(TableError, match=r"table\.toml: .*save the file as UTF-8"):
        read(tmp_path, CLEAN.encode("utf-16"))


def test_limits(tmp_path):
    def table(count):
        return "version = 1\n" + "".join(f"[[shape]]\nn={n + 1}\nk=16\n" for n in range(count))

    started = time.process_time()
    assert len(read(tmp_path, table(1000)).shapes) == 1000
    for content, message in (table(10_001), "limit of 10000"), (CLEAN + "#" * 2**20, "1 MB"):
        with pytest.raises(TableError, match=message):
            read(tmp_path, content)
    assert time.process_time() - started < 2


@pytest.mark.parametrize("filler", ["\n", "\r\n", "\r", " \t\n", "#\n", " "])
def test_blank_lines_take_no_time(tmp_path, filler):
    started, blank = time.process_time(), filler * 70_000
    for clean in CLEAN, TUNED:
        assert read(tmp_path, blank + clean + blank) == read(tmp_path, clean)
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("op = 0x" + "f" * 4000, "op is .*, but must be text"),
        ("op = " + "9" * 500_000, "not valid TOML"),
        ("[[shape]]\nk = 16\nn = 1e300", "n is 1e.300, which is too large"),
        ("op = " + "{a.a.a.a.a.a.a.a.a.a.a.a.a.a.a = " * 90 + "1" + "}" * 90, "op is"),
        (f'"{"a" * 9000}" = 1\n"{"A" * 9000}" = 2', "given twice"),
        ("op = " + "[" * 100_000, "not valid TOML"),
        ("[[shape]]\n" * 90_000, "limit of 10000"),
    ],
    ids=lambda text: text[:20],
)
def test_an_outsize_key_or_value_is_refused_at_once(tmp_path, line, message):
    started = time.process_time()
    with pytest.raises(TableError, match=f"table.toml: .*{message}") as caught:
        read(tmp_path, CLEAN + line)
    assert time.process_time() - started < 2 and len(str(caught.value)) < 400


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


def test_a_bucket_covers_its_steps_unless_they_have_a_config_of_their_own(tmp_path):
    text = TUNED + 'step.288 = "m64n64-w1-s5"\nm.384 = "m64n64-w1-s6"\n'
    (path := tmp_path / "h100.toml").write_text(text)
    table = read_tuned(path)
    stages = {step.m_bucket: config.stages for step, config in table.configs.items()}
    assert stages == {16: 6, 288: 5, 320: 6, 384: 6} and format_tuned(table) == text
    path.write_text(text.replace("m.384", "m.512"))
    with pytest.raises(TableError, match=r"step\.288 refines m\.384, which is missing"):
        read_tuned(path)


@pytest.mark.parametrize(
    ("names", "stages"),
    [
        (["mine.toml"], 3),
        (["mine.toml", "new.toml"], 4),
        (["new.toml", "mine.toml"], 4),
        (["new.toml", "other/mine.toml"], 4),
        (["mine.toml", "carrier.toml"], 5),
        (["carrier.toml", "new.toml", "mine.toml"], 4),
        (["new.toml", "tuned/h100.toml"], 3),
        (["."], 4),
        (["mine.toml", "other/mine.toml"], 2),
        (["mine.toml", "other/mine.toml", "mine.toml"], 3),
    ],
)
def test_a_tuned_table_that_is_named_beats_one_that_is_found(tmp_path, names, stages):
    inner = TUNED.replace("version = 1", "[[tuned]]").replace("[shape]", "[tuned.shape]")
    files = {
        "mine.toml": CLEAN,
        "other/mine.toml": CLEAN,
        "other/tuned/h100.toml": TUNED.replace("-s6", "-s2"),
        "tuned/h100.toml": TUNED.replace("-s6", "-s3") + 'm.32 = "m64n64-w1-s6"',
        "tuned/._h100.toml": "what macOS leaves beside a file",
        "new.toml": TUNED.replace("-s6", "-s4"),
        "carrier.toml": CLEAN + inner.replace("-s6", "-s5"),
    }
    (tmp_path / "other/tuned").mkdir(parents=True)
    (tmp_path / "tuned").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    ((_, configs),) = read_tables([tmp_path / name for name in names]).tuned
    assert configs[Signature("gemm", 576, 512, 16)].stages == stages and len(configs) == 2


def test_folders_of_tables_that_cannot_be_read(caplog):
    with public_folder() as folder:
        expected = read(folder, CLEAN)
        (closed := folder / "tuned").mkdir(0)
        with unprivileged():
            assert read_tables([folder]) == expected and "tuned: cannot be read" in caplog.text
            for path in closed, closed / "table.toml":
                with pytest.raises(TableError, match="cannot be read: Permission denied"):
                    read_tables([path])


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
