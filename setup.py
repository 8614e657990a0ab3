"""Finds the packages and their C code, so that none can be left out of the wheel."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOTS = {"ptcap": "src/ptcap", "ptcap.capture": "capture", "ptcap.reader": "reader"}

PACKAGES = {
    ".".join([name, *marker.parent.relative_to(root).parts]): marker.parent
    for name, root in ROOTS.items()
    for marker in sorted(Path(root).rglob("__init__.py"))
}

# The C and assembly files in a package's native/ folder become its _native module.
EXTENSIONS = [
    Extension(
        f"{name}._native",
        sources=sorted(map(str, folder.glob("native/**/*.[cS]"))),
        depends=sorted(map(str, folder.glob("native/**/*.[hs]"))),
        # Vector loads of fields that were just stored one by one stall the hot loops.
        extra_compile_args=[
            "-O2",
            "-std=gnu11",
            "-Wall",
            "-Wextra",
            "-fvisibility=hidden",
            "-fno-tree-vectorize",
        ],
    )
    for name, folder in PACKAGES.items()
    if any(folder.glob("native/**/*.c"))
]

# The fork server's agent is copied into other programs, so it may need nothing from outside.
_ALONE = ["-fno-sanitize=all", "-fno-lto", "-fno-profile-arcs"]
EXTENSIONS.append(
    Extension(
        "ptcap.capture.forking._agent",
        sources=sorted(map(str, Path("capture/forking/agent").glob("*.[cS]"))),
        depends=sorted(map(str, Path("capture").glob("**/*layout.h")))
        + sorted(map(str, Path("capture/forking/agent").glob("*.h"))),
        extra_compile_args=[
            *("-Os", "-std=gnu11", "-Wall", "-Wextra", "-fvisibility=hidden", "-ffreestanding"),
            *("-fno-stack-protector", "-mgeneral-regs-only", "-U_FORTIFY_SOURCE", *_ALONE),
        ],
        extra_link_args=["-nostdlib", "-Wl,-z,defs,-e,start", *_ALONE],
    )
)


class BuildWithAssembly(build_ext):
    def build_extensions(self):
        self.compiler.src_extensions = [*self.compiler.src_extensions, ".S"]
        super().build_extensions()


setup(
    packages=list(PACKAGES),
    package_dir=ROOTS,
    package_data={"": ["py.typed", "*.pyi", "*.html", "*.css", "*.js", "*.bin"]},
    include_package_data=False,
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": BuildWithAssembly},
)
