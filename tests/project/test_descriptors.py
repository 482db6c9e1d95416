"""C and CUDA ask an operator's traits, never which one it is, and no enum's order means a thing."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = [
    path
    for top in ("csrc", "cuda")
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".c", ".h", ".cu", ".cuh", ".cpp")
]
UNORDERED = ["fo_dtype", "fo_strategy", "fo_access", "fo_join", "fo_pack_form"]


def code_of(path):
    return re.sub(r"//.*", "", path.read_text())


def members_of(enum):
    headers = "".join(code_of(path) for path in SOURCES if path.suffix == ".h")
    return re.findall(r"FO_\w+", re.search(rf"enum {{([^{{}}]*)}} {enum};", headers)[1])


FORMS = [
    f"FO_{name}" for name in re.findall(r"X\((\w+), \d", code_of(ROOT / "csrc/core/token_job.h"))
]
MEMBER = rf"\b(?:{'|'.join([*FORMS, *(m for each in UNORDERED for m in members_of(each))])})\b"
ORDER = r" (?:<|>|<=|>=) "  # clang-format puts no spaces round a template's brackets
RELAPSE = re.compile(
    "|".join(
        [
            rf"{ORDER}(?:\(\w+\))?{MEMBER}|{MEMBER}{ORDER}",
            rf"(?:access|kAccess|strategy|join|form){ORDER}",
            rf"[=!]= (?:{'|'.join(FORMS)})\b",
            r"FO_ID_[a-z]",  # only the lists' own macros name an id
            r"(?:op|pass)(?:\.|->)id (?:[=!]=|[<>]=?) ",
            r"[=!]= &?fo_\w+_op\b",
        ]
    )
)


def test_no_code_tests_an_id_or_an_order():
    assert len(SOURCES) > 50 and len(FORMS) == 5
    found = [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in SOURCES
        for line in code_of(path).splitlines()
        if RELAPSE.search(line)
    ]
    assert found == []


@pytest.mark.parametrize(
    "line",
    [
        "if (job->op.id == FO_ID_softmax)",
        "case FO_ID_tokens_fused:",
        "job->pass.id >= last",
        "op == &fo_softmax_op",
        "plan->access <= FO_SCALED",
        "request->access <= (int)access",
        "FO_ROWS <= wanted",
        "tensor->dtype < FO_F32",
        "options->form == FO_MEAN_LOSS",
    ],
)
def test_a_relapse_is_caught(line):
    assert RELAPSE.search(line)


def test_a_slice_operator_has_a_file_of_its_name_in_each_back_end():
    listed = set(re.findall(r"X\((\w+),", code_of(ROOT / "csrc/core/slice_operators.h")))
    assert {path.stem for path in ROOT.glob("csrc/cpu/ops/slices/*.c")} == listed
    assert {path.stem for path in ROOT.glob("cuda/ops/slices/*.cu")} == listed


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("logsumexp", "", "needs State<Real>"),
        ("logsumexp", "template <class R> using State = fo::MaxRest<R>;", "needs finish"),
        ("softmax", "template <class R> using State = fo::MaxSum<R>;", "needs make_maps"),
        ("logsumexp_backward", "", "needs maps_from_stats"),
        ("softmax", "static constexpr bool kMaps = false;", "traits belong in"),
    ],
)
def test_the_compiler_says_what_an_operator_lacks(name, body, message):
    source = f"""#include "skeletons/operator.cuh"
        struct Op : fo::SliceOperator<fo_{name}_op> {{ {body} }};
        static_assert(fo::check_operator<Op, fo_{name}_op>());"""
    includes = [f"-I{ROOT / folder}" for folder in ("csrc", "cuda/emulator", "cuda")]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]
    errors = subprocess.run(command, input=source, capture_output=True, text=True).stderr
    assert re.search(f"error: static.assert.*{message}", errors)
