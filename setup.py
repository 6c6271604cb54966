"""The native loops. They use the stable ABI, so one wheel serves Python 3.11 and later."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            name,
            sources=[name.replace(".", "/") + ".c"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-Wall", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
        for name in ("kvstore.base._table", "kvstore.transport._copy", "kvstore.wire._keys")
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
