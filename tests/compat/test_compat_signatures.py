"""The stand-in takes each release's arguments, by position and by keyword."""

import pytest
import torch
from support import operand, same_bits, weight
from support.indexer_cases import decode, prefill

import dg_aot
from dg_aot.compat import deep_gemm

RECIPES = "recipe recipe_a recipe_b compiled_dims disable_ue8m0_cast"
PSUM = "use_psum_layout ensure_zero_padding"
PREFILL = "q kv weights cu_seq_len_k_start cu_seq_len_k_end"
PAGED = "q kv_cache weights context_lens block_table schedule_meta max_context_len"
K_GROUPED = "c recipe compiled_dims use_psum_layout"
# vLLM 0.26's copy, vLLM 0.36's (2.9), and sgl-deep-gemm 0.1.5 and 0.2.5. Where one only adds
# arguments to another, the longer stands here.
SIGNATURES = [
    ("fp8_gemm_nt", f"a b d c {RECIPES} alpha epilogue"),
    ("fp8_fp4_gemm_nt", f"a b d c {RECIPES} alpha epilogue"),
    ("bf16_gemm_nt", "a b d c compiled_dims alpha epilogue"),
    (
        "m_grouped_fp8_gemm_nt_contiguous",
        f"a b d grouped_layout {RECIPES} {PSUM} expected_m_for_psum_layout epilogue",
    ),
    ("m_grouped_fp8_gemm_nn_contiguous", f"a b d grouped_layout {RECIPES} {PSUM} epilogue"),
    ("m_grouped_fp8_gemm_nt_contiguous", "a b d m_indices"),
    ("m_grouped_fp8_gemm_nt_masked", f"a b d masked_m expected_m {RECIPES} epilogue"),
    ("m_grouped_bf16_gemm_nt_masked", "a b d masked_m expected_m compiled_dims epilogue"),
    ("k_grouped_fp8_gemm_nt_contiguous", f"a b d ks ks_tensor {K_GROUPED}"),
    ("k_grouped_fp8_gemm_nt_contiguous", f"a b d ks_cpu grouped_layout {K_GROUPED} epilogue"),
    (
        "k_grouped_fp8_gemm_nt_contiguous",
        f"a b d ks grouped_layout {K_GROUPED} use_padded_sf_layout epilogue",
    ),
    ("fp8_einsum", "expr a b d c recipe epilogue use_128x4_sfd_layout"),
    ("fp8_mqa_logits", "q kv weights ks ke clean_logits max_seqlen_k"),
    ("fp8_fp4_mqa_logits", f"{PREFILL} clean_logits max_seqlen_k logits_dtype"),
    ("fp8_fp4_mqa_logits", f"{PREFILL} max_seqlen_k logits_dtype schedule_meta"),
    ("fp8_fp4_mqa_logits", f"{PREFILL} max_seqlen_k schedule_meta"),
    ("fp8_paged_mqa_logits", f"{PAGED} clean_logits indices"),
    ("fp8_fp4_paged_mqa_logits", f"{PAGED} clean_logits logits_dtype indices"),
    ("fp8_fp4_paged_mqa_logits", f"{PAGED} logits_dtype indices"),
    ("fp8_fp4_paged_mqa_logits", f"{PAGED} indices"),
]
DEFAULTS = dict.fromkeys(
    ["c", "recipe", "recipe_a", "recipe_b", "alpha", "epilogue", "indices"], None
) | {
    "compiled_dims": "nk", "disable_ue8m0_cast": False, "use_psum_layout": False,
    "ensure_zero_padding": True, "expected_m_for_psum_layout": None, "use_padded_sf_layout": False,
    "use_128x4_sfd_layout": False, "clean_logits": False, "logits_dtype": torch.bfloat16,
}  # fmt: skip


def logits_case(name):
    """Every row is full, so that the result has no unwritten values."""
    if "paged" in name:
        q, cache, weights, _, table, length = decode(2, 1, 64)
        lengths = torch.full((2, 1), length).int()
        schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
        values = q, cache, weights, lengths, table, schedule, length
        given = dict(zip(PAGED.split(), values, strict=True))
        expected = dg_aot.paged_mqa_logits(q, cache, weights, lengths, table, length)
    else:
        q, k, weights, *_ = prefill(3, 90)
        starts, ends = torch.full((3,), 10).int(), torch.full((3,), 50).int()
        given = dict(zip(PREFILL.split(), (q, k, weights, starts, ends), strict=True))
        given |= {"ks": starts, "ke": ends, "max_seqlen_k": 40, "schedule_meta": ends}
        expected = dg_aot.mqa_logits(q, k, weights, starts, ends)[:, 10:50]
    return given | {"q": (q, None) if "fp4" in name else q}, expected


def gemm_case(name):
    """One group, so that each kind of GEMM is the same product."""
    a, b = operand(128, 128), (operand if "k_grouped" in name else weight)(128, 128)
    expected, layout = dg_aot.gemm(a, b), torch.zeros(128).int()
    if "bf16" in name:
        a, b = [torch.randn(128, 128).bfloat16()], [torch.eye(128).bfloat16()]
        expected = a[0]
    given = {"grouped_layout": layout, "m_indices": layout, "expected_m": 1, "expr": "bhr,hdr->bhd"}
    given["masked_m"] = counts = torch.tensor([128]).int()
    if "k_grouped" in name:
        given |= {"ks": [128], "ks_cpu": [128], "ks_tensor": counts, "grouped_layout": counts}
        given["recipe"], expected = (1, 1, 128), expected[None]
    elif "grouped" in name or "einsum" in name:
        b = [each[None].mT if "_nn" in name else each[None] for each in b]
    if "masked" in name or "einsum" in name:
        *a, expected = (each.unsqueeze(int("einsum" in name)) for each in (*a, expected))
    a, b = (each[0] if "bf16" in name else tuple(each) for each in (a, b))
    return given | {"a": a, "b": b, "d": torch.zeros_like(expected)}, expected


def call(name, names, by_position, **changes):
    given, expected = (logits_case if "logits" in name else gemm_case)(name)
    given = {each: (DEFAULTS | given | changes)[each] for each in names.split()}
    function = getattr(deep_gemm, name)
    result = function(*given.values()) if by_position else function(**given)
    return given.get("d", result), expected.to(given.get("logits_dtype", expected.dtype))


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(("name", "names"), SIGNATURES)
def test_each_signature(name, names, by_position):
    assert same_bits(*call(name, names, by_position))


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(
    ("name", "names", "lacking"),
    [
        (name, names, each)
        for name, names in SIGNATURES
        for each in ("epilogue", "indices", "use_padded_sf_layout", "use_128x4_sfd_layout")
        if each in names.split()
    ],
)
def test_what_we_lack_is_refused_in_any_place(name, names, lacking, by_position):
    value = {"epilogue": object(), "indices": torch.zeros(2).int()}.get(lacking, True)
    with pytest.raises(dg_aot.UnsupportedError, match="lacks"):
        call(name, names, by_position, **{lacking: value})


def test_an_argument_given_twice_is_refused():
    with pytest.raises(dg_aot.InputValueError, match="one of ks and ks_cpu"):
        call("k_grouped_fp8_gemm_nt_contiguous", "a b d ks ks_cpu", False)
    with pytest.raises(dg_aot.InputTypeError, match="a dtype is out of place"):
        deep_gemm.fp8_fp4_paged_mqa_logits(*[None] * 7, torch.float32, logits_dtype=torch.float32)
