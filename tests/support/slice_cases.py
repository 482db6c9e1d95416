"""A shape, a dim and a forced plan for each CUDA kernel of the slice operators."""

import pytest


def case(shape, dim, **plan):
    return pytest.param(shape, dim, plan, id="-".join(map(str, [*shape, *plan.values()])))


JOINS = [
    {"splits": 1},
    {"splits": 1, "resident_tiles": 2},
    {"splits": 3, "join": "cluster"},
    {"splits": 3, "join": "grid"},
]
CASES = [
    *[case((n, 301), 0, strategy="registers", access="single") for n in (3, 5)],
    *[case((3, n, 1096), 1, strategy="registers", access="vector") for n in (2, 3, 8)],
    *[case((n, 2, 1031), 0, strategy="registers", access="scalar") for n in (2, 4, 7)],
    case((6, 301), 0, strategy="registers", access="scalar"),
    *[case((301, length), 1, strategy="packed", lanes=1) for length in (2, 3, 5, 6, 8, 9, 11)],
    *[case((70, length), 1, strategy="packed", lanes=1) for length in (17, 32, 47)],
    case((77, 61), 1, strategy="packed", lanes=2),
    case((19, 197), 1, strategy="packed", lanes=8),
    case((41, 13, 3), 1, strategy="packed"),
    *[case((67, n), 1, strategy="short_rows", lanes=8) for n in (8, 40, 72, 120)],
    case((5, 168), 1, strategy="short_rows"),
    case((5, 512), 1, strategy="short_rows"),
    case((67, 72), 1, strategy="rows", access="vector", lanes=2),
    case((9, 1003), 1, strategy="rows", access="vector", lanes=8),
    case((5, 3000), 1, strategy="rows", access="vector", lanes=64),
    case((2, 20011), 1, strategy="rows", access="vector", lanes=32, splits=8, join="cluster"),
    *[case((2, 30011), 1, strategy="rows", access="vector", lanes=256, **join) for join in JOINS],
    *[
        case((3, width), 1, strategy="rows", access=access, lanes=64, **join)
        for width, access in [(4004, "general"), (4003, "general"), (2003, "wide")]
        for join in JOINS
    ],
    *[
        case((301, width), 0, strategy="columns", access=access, lanes=lanes, **join)
        for width, access, lanes in [
            (88, "vector", 16),
            (5, "scalar", 128),
            (44, "general", 8),
            (43, "general", 8),
            (19, "wide", 16),
        ]
        for join in JOINS
    ],
    *[case((301, width), 0, strategy="panels", **join) for width in (88, 281) for join in JOINS],
    *[case((576, 16), 0, strategy="staged", threads=32, **join) for join in JOINS],
    case((2, 21, 1027), 1, strategy="columns", access="scalar", lanes=1),
    case((70, 1027), 0, strategy="columns", access="scalar", lanes=2, splits=2, join="cluster"),
]
