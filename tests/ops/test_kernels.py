"""What must hold of every operation's kernels, and of what those are made from."""

import ctypes
import dataclasses
import io
import json
import re

import pytest
from elftools.elf.elffile import ELFFile
from support import cli

from dg_aot import BundleError, CompileError, catalog
from dg_aot.catalog import OPERATIONS, generic_specs, spec_named
from dg_aot.cli.bundle import is_built, verify
from dg_aot.compiler import own_source
from dg_aot.compiler.toolchain import cubin_key, find_compiler
from dg_aot.gpus import HOPPER
from dg_aot.kernel import loading
from dg_aot.matmul.sm90 import storage
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import generic_configs
from dg_aot.matmul.spec import gemm_spec
from dg_aot.ops.quantize.spec import QUANTIZE_SPEC
from dg_aot.store.bundle import embedded_bundle

each_operation = pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.name)
GEMM_NAME = generic_configs()[0].name


def first_spec(operation):
    return next(iter(operation.kernels.generic()))


def members(kind, path="", start=0):
    """Each field's path, offset and size, with those of the structures inside."""
    for name, inner in (field for base in kind.__mro__ for field in vars(base).get("_fields_", ())):
        field = getattr(kind, name)
        if not name.startswith("_"):
            yield path + name, start + field.offset, field.size
            if issubclass(inner, ctypes.Structure):
                yield from members(inner, f"{path}{name}.", start + field.offset)


def mirror_errors(spec, entry_points):
    """The compiler holds each mirror against the type that the kernel really takes."""
    lines = ["template <class Params> __device__ Params argument_of(void (*)(Params));"]
    for symbol, mirror in entry_points.items():
        kind = f"{symbol}_argument"
        lines.append(f"using {kind} = decltype(argument_of(dg::{symbol}));")
        lines.append(f'static_assert(sizeof({kind}) == {ctypes.sizeof(mirror)}, "its size");')
        for path, offset, size in members(mirror):
            member = f"(({kind}*)0)->{path}"
            holds = f"__INTADDR__(&{member}) == {offset} && sizeof({member}) == {size}"
            lines.append(f'static_assert({holds}, "the place of {path}");')
    # An error of our own shows that the compiler got this far, and spares it generating code.
    lines.append('static_assert(false, "the end");')
    source = spec.source(HOPPER)
    with pytest.raises(CompileError, match="the end") as caught:
        find_compiler("nvrtc").compile(
            dataclasses.replace(source, text="\n".join([source.text, *lines]))
        )
    errors = re.findall(r"\): .*error\b.*", str(caught.value))
    assert "the end" in errors.pop()
    return errors


@pytest.mark.parametrize("file_name", sorted({spec.file_name for spec in generic_specs()}))
def test_python_mirrors_each_kernels_parameters(file_name):
    spec = next(spec for spec in generic_specs() if spec.file_name == file_name)
    assert not mirror_errors(spec, spec.entry_points)
    cubin = ELFFile(io.BytesIO(loading.embedded_kernel(spec, HOPPER).read()))
    arguments = [s for s in cubin.iter_sections() if s.name.startswith(".nv.constant0.")]
    assert len(arguments) == len(spec.entry_points)  # each kernel has one such section


def test_a_mirror_with_two_fields_swapped_is_caught():
    ((symbol, mirror),) = spec_named(GEMM_NAME).entry_points.items()
    names = {"m": "n", "n": "m"}
    fields = [(names.get(name, name), kind) for name, kind in mirror._fields_]
    swapped = type("Swapped", (ctypes.Structure,), {"_fields_": fields})
    assert "the place of m" in str(mirror_errors(spec_named(GEMM_NAME), {symbol: swapped}))


@each_operation
def test_an_operation_is_embedded_inspected_and_verified(operation):
    assert all(loading.embedded_kernel(spec, HOPPER) for spec in operation.kernels.generic())
    report = json.loads(cli("inspect", "--kernel", first_spec(operation).name, "--json").stdout)
    assert report["threads"] == first_spec(operation).threads and report["spill_bytes"] == 0
    assert callable(operation.trials.wrong_kernels) and operation.trials.SAMPLES


def test_a_config_s_fusion_and_format_are_independent():
    plain, gated = map(Config.parse, ("m128n256-w2-s4-row", "m128n256-w2-s4-gated"))
    both = dataclasses.replace(gated, format=plain.format)
    assert both.name == "m128n256-w2-s4-gated-row"
    with pytest.raises(ValueError, match="the recipe row uses the gated kernels of mxfp8"):
        Config.parse(both.name)


def test_each_embedded_kernel_belongs_to_one_operation():
    for _, name in embedded_bundle().kernels:
        assert (
            sum(operation.kernels.spec_named(name) is not None for operation in OPERATIONS) == 1
        ), name


@pytest.mark.parametrize("arguments", [(), (16, 128), (16, 128, 128, "--kernel", "quantize")])
def test_inspect_takes_a_shape_or_a_name(arguments):
    done = cli("inspect", *arguments, check=False)
    assert done.returncode == 2 and "M, N and K, or --kernel" in done.stderr


@pytest.fixture
def edit(monkeypatch):
    """Appends a line to a file under kernels/, as far as this process can tell."""

    def forget():
        for cached in own_source._headers_of, loading.embedded_kernel, gemm_spec, Config.parse:
            cached.cache_clear()

    def edit(file_name):
        files = own_source.kernel_files()
        monkeypatch.setitem(files, file_name, files.get(file_name, "") + "// edited\n")
        forget()

    yield edit
    forget()


@pytest.mark.parametrize(
    ("file_name", "changed"),
    [
        ("unused.cuh", set()),
        ("gemm/load/tma.cuh", {GEMM_NAME}),
        ("gemm.cu", {GEMM_NAME}),
        ("quantize/vector.cuh", {"quantize"}),
        ("common/types.cuh", {GEMM_NAME, "quantize"}),
    ],
)
def test_an_edit_outdates_only_the_kernels_that_are_made_from_it(edit, file_name, changed):
    def keys():
        specs = spec_named(GEMM_NAME), QUANTIZE_SPEC
        return {spec.name: cubin_key(spec.source(HOPPER), find_compiler()) for spec in specs}

    before = keys()
    edit(file_name)
    assert {name for name, _ in keys().items() - before.items()} == changed
    assert {
        name for name in before if not loading.embedded_kernel(spec_named(name), HOPPER)
    } == changed


def test_verify_refuses_a_checkout_whose_kernels_are_outdated(edit):
    edit("gemm/mainloop.cuh")
    with pytest.raises(BundleError, match="pip install -e"):
        verify()


def test_a_kernel_that_a_checkout_no_longer_has_is_outdated(monkeypatch):
    assert is_built(embedded_bundle())
    monkeypatch.setattr(catalog, "OPERATIONS", OPERATIONS[:-1])
    assert not is_built(embedded_bundle())


def test_an_edit_to_the_plan_of_shared_memory_outdates_the_gemms(edit, monkeypatch):
    monkeypatch.setattr(storage, "_TILE_BYTES", storage._TILE_BYTES - 1024)
    edit("unused.cuh")
    assert not loading.embedded_kernel(spec_named(GEMM_NAME), HOPPER)
    assert loading.embedded_kernel(QUANTIZE_SPEC, HOPPER)


def test_the_architecture_is_part_of_a_kernels_key():
    keys = {cubin_key(QUANTIZE_SPEC.source(arch), find_compiler()) for arch in (HOPPER, "sm_100a")}
    assert len(keys) == 2
    assert not any(loading.embedded_kernel(spec, "sm_100a") for spec in generic_specs())
