import sys
from pathlib import Path

from setuptools import Extension, setup

# A build front end does not put the project on the path.
sys.path.insert(0, str(Path(__file__).parent))
from build_support.extension import BuildExtension
from build_support.toolchain import check_python

check_python()
setup(
    ext_modules=[
        Extension(
            "fusedops._C",
            sources=sorted(str(path) for path in Path("csrc").rglob("*.c")),
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
