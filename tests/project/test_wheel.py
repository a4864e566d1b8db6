"""The way of docs/air-gapped.md: from a model's config to a wheel that is installed elsewhere."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import PROJECT, cli, run

from dg_aot.catalog import generic_specs
from dg_aot.compiler.toolchain import cubin_key, find_compiler
from dg_aot.gpus import HOPPER
from dg_aot.matmul.sm90.space import generic_configs
from dg_aot.store.cache import Cache

pytestmark = pytest.mark.slow
ALONE = {"PYTHONPATH": ""}
# The kernels that installing the checkout compiled, which spares each build here minutes.
WARM = {"DG_AOT_CACHE_DIR": Cache().folder, **ALONE}
# With the NVRTC that is installed, since a torch for CUDA 12 pins another than the build does.
BUILD = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check")


def build(source, folder, kind="--wheel", **variables):
    done = run(*BUILD, kind, "--outdir", folder, source, **WARM | variables)
    (artifact,) = Path(folder).iterdir()
    return artifact, done.stdout + done.stderr


def cubins(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".cubin")}


def environment(folder):
    """A new one, which borrows the dependencies of this one but not its dg_aot."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "zz-borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python", site


def install(python, *arguments):
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, *arguments, **WARM)


def quickstart(python, folder):
    done = run(python, PROJECT / "examples/quickstart.py", cwd=folder, **ALONE)
    assert "(embedded" in done.stdout and "no kernels built" not in done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(PROJECT, tmp_path_factory.mktemp("dist"))[0]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    archive, _ = build(PROJECT, tmp_path_factory.mktemp("sdist"), "--sdist")
    with tarfile.open(archive) as files:
        files.extractall(archive.parent, filter="data")
    return Path(str(archive).removesuffix(".tar.gz"))


def test_the_wheel_is_small_and_tied_to_no_abi(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert wheel.name.endswith("-py3-none-any.whl") and wheel.stat().st_size < 25e6
    assert "dg_aot/kernels/gemm.cu" in names and not [name for name in names if ".so" in name]


def test_the_sdist_builds_the_same_wheel(wheel, sdist, tmp_path):
    assert build(sdist, tmp_path / "dist")[0].read_bytes() == wheel.read_bytes()


def test_compiling_again_gives_the_same_cubins(wheel, tmp_path):
    """The cache lacks one kernel of each CUDA file, and there is no nvcc."""
    cache = shutil.copytree(WARM["DG_AOT_CACHE_DIR"], tmp_path / "cache")
    compiler = find_compiler("nvrtc", 12, pypi_first=True)
    sources = {spec.file_name: spec.source(HOPPER) for spec in generic_specs()}.values()
    evicted = [cache / f"dg-{cubin_key(source, compiler)}.cubin" for source in sources]
    for path in evicted:
        path.unlink()
    (table := tmp_path / "mine.toml").write_text("version = 1\n[[shape]]\nn=576\nk=7168\nm=[16]")
    variables = {"DG_AOT_CACHE_DIR": cache, "DG_AOT_SHAPES": table, "PATH": ""}
    rebuilt, progress = build(PROJECT, tmp_path / "dist", **variables)
    assert cubins(rebuilt).items() <= cubins(wheel).items() and "dg_aot: [1/" in progress
    assert all(path.exists() for path in evicted)


def test_from_a_config_to_an_installed_wheel(wheel, sdist, tmp_path):
    table = tmp_path / "mine.toml"
    table.write_text(
        cli("shapes", "from-model", PROJECT / "tests/models/qwen3-8b.json", "--tp", 2).stdout
    )
    mine, _ = build(sdist, tmp_path / "wheelhouse", DG_AOT_SHAPES=table)
    assert "+shapes." in mine.name and mine.name != wheel.name
    python, site = environment(tmp_path / "env")
    install(python, "--find-links", tmp_path / "wheelhouse", "dg_aot")

    def command(*arguments, check=True):
        return run(python.with_name("dg-aot"), *arguments, cwd=tmp_path, check=check, **ALONE)

    command("shapes", "check", table)
    assert command("shapes", "check", PROJECT / "shapes", check=False).returncode == 1
    assert json.loads(command("list", "--json").stdout)["tables"] in mine.name
    command("verify")
    victim = site / "dg_aot/_bundle/quantize.sm_90a.cubin"
    victim.write_bytes(victim.read_bytes()[:-1])
    done = command("verify", check=False)
    assert done.returncode == 1 and "reinstall" in done.stdout


def test_pip_installs_the_next_wheel(tmp_path):
    shape = "[[shape]]\nn = 576\nk = 7168\n"
    tuned = f'gpu = "NVIDIA H100 80GB HBM3"\nsms = 132\n{shape}m.16 = "{generic_configs()[0]}"'
    texts = {"mine": shape + "m = [16]", "more": shape + "m = [64]", "retuned": tuned}
    for name, text in texts.items():
        (tmp_path / name).write_text(f"version = 1\n{text}")
    guide = (PROJECT / "docs/air-gapped.md").read_text("utf-8")
    steps = "\n".join(re.findall(r"(?m)^(?:rm|DG_AOT_SHAPES=\S+ pip|pip install --no).*", guide))
    steps = steps.replace("wheel .", 'wheel "$PROJECT"').replace("$PWD/mine.toml", "$TABLES")
    (index := tmp_path / "index").mkdir()
    (by_guide, site), (by_name, other_site) = (environment(tmp_path / name) for name in "ab")
    offline = {"PIP_NO_INDEX": 1, "PIP_NO_DEPS": 1, "PIP_NO_BUILD_ISOLATION": 0, **WARM}

    def shell(python, script, **variables):
        script = f'pip() {{ "$0" -m pip "$@"; }}\n{script}'
        run("bash", "-ec", script, python, cwd=tmp_path, **offline, **variables)

    def installed(site):
        return [f"{path.stem}-py3-none-any.whl" for path in site.glob("dg_aot-*.dist-info")]

    # Each round adds to the tables, but the last takes away.
    for names in ["mine"], ["mine", "more"], ["mine", "more", "retuned"], ["more"]:
        tables = ":".join(str(tmp_path / name) for name in names)
        shell(by_guide, steps, PROJECT=PROJECT, TABLES=tables)
        (newest,) = {path.name for path in tmp_path.glob("wheelhouse/*")} - set(os.listdir(index))
        assert installed(site) == [newest]
        if "mine" in names:
            shutil.copy(tmp_path / "wheelhouse" / newest, index)
            shell(by_name, "pip install --upgrade --find-links index dg_aot")
            assert installed(other_site) == [newest]


def test_the_installed_wheel_runs_away_from_the_checkout(wheel, tmp_path):
    python, site = environment(tmp_path / "env")
    install(python, wheel)
    quickstart(python, tmp_path)
    code = "import dg_aot; print(dg_aot.__file__, dg_aot.version_key())"
    assert str(site) in run(python, "-c", code, cwd=tmp_path, **ALONE).stdout


@pytest.mark.parametrize("how", ["git", "editable"])
def test_installing_from_source(sdist, tmp_path, how):
    source = shutil.copytree(sdist, tmp_path / "source")
    python, _ = environment(tmp_path / "env")
    if how == "git":
        for step in ("init", "add .", "-c user.name=test -c user.email=test commit -m test"):
            run("git", *step.split(), cwd=source)
    install(python, *([f"git+file://{source}"] if how == "git" else ["-e", source]))
    quickstart(python, tmp_path)


def test_a_bad_table_stops_the_build(tmp_path):
    (table := tmp_path / "bad.toml").write_text('version = 1\n[[shape]]\nname="q"\nn=8\nk=100')
    done = run(*BUILD, "--wheel", "-o", tmp_path, PROJECT, check=False, DG_AOT_SHAPES=table)
    output = done.stdout + done.stderr
    assert done.returncode and "bad.toml: shape 1 ('q'): k is 100" in output
    assert "Traceback" not in output
