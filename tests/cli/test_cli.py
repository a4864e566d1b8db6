import json
import sys

import pytest
import torch
from support import PROJECT, cli, python, run
from support.tools import skip_without

from dg_aot.store.cache import Cache
from dg_aot.tables.tuned import read_tables

QWEN = PROJECT / "tests/models/qwen3-8b.json"
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def report(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def test_check_tells_by_its_exit_code(tmp_path):
    table = tmp_path / "mine.toml"
    table.write_text(cli("shapes", "from-model", QWEN).stdout)
    assert "20 of 20" in cli("shapes", "check", table, PROJECT / "shapes/qwen3-8b.toml").stdout
    table.write_text(cli("shapes", "from-model", "--tp", 1, 8, QWEN).stdout)
    assert len(read_tables([table]).shapes) == 8
    done = cli("shapes", "check", table, check=False)
    assert done.returncode == 1 and "n=768" in done.stdout and "m=1+" in done.stdout
    missing = report("shapes", "check", table, check=False)["missing"]
    assert [(shape["n"], shape["k"]) for shape in missing] == [(768, 4096), (4096, 1536)]
    table.write_text("version = 1\n[[shape]]\nn = 1")
    done = cli("shapes", "check", table, check=False)
    assert done.returncode == 2 and "mine.toml: shape 1: 'k' is missing" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("shapes", "check", "nowhere.toml"), "nowhere.toml"),
        (("shapes", "from-model", PROJECT / "docs"), "config.json"),
        (("shapes", "from-model", QWEN, "--tp", 5), "--tp 5"),
        (("inspect", 1, 8, 24), "multiple of 16"),
        pytest.param(("bench", 1, 8, 16), "driver", marks=no_gpu),
        pytest.param(("tune", PROJECT / "shapes"), "driver", marks=no_gpu),
    ],
)
def test_a_mistake_gets_a_message(arguments, message):
    done = cli(*arguments, check=False)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "arguments", [["--help"], ["shapes", "from-model", QWEN], ["shapes", "misses"]]
)
def test_help_and_shapes_need_no_torch(arguments):
    imports = run(sys.executable, "-X", "importtime", "-m", "dg_aot", *arguments).stderr
    assert "typer" in imports and " torch" not in imports


def test_import_needs_nothing_and_writes_nothing(tmp_path):
    code = """
import sys, dg_aot
assert not {"torch", "cuda.bindings", "transformers", "vllm"} & set(sys.modules)
assert all(getattr(dg_aot, name) for name in dg_aot.__all__) and dg_aot.nn and dg_aot.compat
assert not {"transformers", "vllm", "sglang", "deep_gemm"} & set(sys.modules)
"""
    python(code, cwd=tmp_path, HOME=tmp_path / "none", PATH="", DG_AOT_CACHE_DIR="")
    assert not list(tmp_path.iterdir())


def test_list_covers_every_m():
    entries = [e for e in report("list")["entries"] if (e["op"], e["n"]) == ("gemm", 576)]
    entries = [entry for entry in entries if entry["tuned_on"] == entries[0]["tuned_on"]]
    assert [e["m_from"] for e in entries] == [1] + [e["m_to"] + 1 for e in entries[:-1]]
    assert entries[-1]["m_to"] is None and entries[0]["config"] in cli("list").stdout


@no_gpu
def test_verify_and_doctor_with_no_gpu():
    assert "None was run" in cli("verify").stdout
    checks = {check["name"]: check for check in report("doctor", check=False)["checks"]}
    assert checks["bundle"]["ok"] and checks["nvrtc"]["ok"] and checks["version key"]["ok"]
    assert not checks["driver"]["ok"] and "525" in checks["driver"]["detail"]
    assert cli("doctor", check=False).returncode == 1


@pytest.mark.slow
def test_doctor_fits_a_screen_and_lists_the_places_when_asked():
    """With every tool missing, which makes its report the longest."""
    code = """
import pathlib, dg_aot.cli.app, dg_aot.compiler.discovery as discovery
discovery._folders = lambda *_: [pathlib.Path(f"/searched/{number}") for number in range(20)]
dg_aot.cli.app.main()
"""
    short, long = (
        run(sys.executable, "-c", code, "doctor", *flags, check=False).stdout
        for flags in ([], ["--verbose"])
    )
    assert len(short.splitlines()) < 20 and "/searched" not in short and "--verbose" in short
    assert "pip install nvidia-cuda-nvcc" in short and long.count("/searched/19") == 5


@pytest.mark.parametrize("command", [["shapes", "check"], ["inspect", 1], ["tune"]])
def test_a_missing_argument_is_named(command):
    done = cli(*command, check=False)
    assert done.returncode == 2 and "Missing argument" in done.stderr


def test_inspect(cache_dir):
    fields = report("inspect", 4096, 7168, 2048)
    assert fields["source"] == "embedded" and fields["spill_bytes"] == 0
    assert fields["registers"] > 100 and fields["smem_bytes"] > 100_000 and not cache_dir.exists()
    skip_without("nvdisasm")
    assert "QGMMA" in cli("inspect", 4096, 7168, 2048, "--sass").stdout


def test_cache_clear_removes_only_our_files(cache_dir):
    Cache().write("cubin", "a" * 32, b"code")
    (cache_dir / "mine.cubin").touch()
    assert report("cache", "info")["cubins"] == report("cache", "clear")["removed_files"] == 1
    assert [path.name for path in cache_dir.iterdir()] == ["mine.cubin"]


def test_the_log_tells_of_compiling():
    builder = "dg_aot.KernelBuilder('support/late_writer.cu', 'copy_late', arch='sm_90')"
    code = f"import dg_aot; {builder}.cubin"
    assert "dg_aot INFO: compiled" in python(code, DG_AOT_LOG="info").stderr
