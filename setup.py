"""Finds the packages and their C code, so that none can be left out of the wheel."""

import os
import shlex
import sysconfig
from pathlib import Path

from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

ROOTS = {"ptcap": "src/ptcap", "ptcap.capture": "capture", "ptcap.reader": "reader"}

PACKAGES = {
    ".".join([name, *marker.parent.relative_to(root).parts]): marker.parent
    for name, root in ROOTS.items()
    for marker in sorted(Path(root).rglob("__init__.py"))
}

# Some serve several packages.
HEADERS = sorted(str(path) for root in ROOTS.values() for path in Path(root).rglob("*.[hs]"))

# The C and assembly files in a package's native/ folder become its _native module.
EXTENSIONS = [
    Extension(
        f"{name}._native",
        sources=sorted(map(str, folder.glob("native/**/*.[cS]"))),
        depends=HEADERS,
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
AGENT = Extension(
    "ptcap.capture.forking._agent",
    sources=sorted(map(str, Path("capture/forking/agent").glob("*.[cS]"))),
    depends=HEADERS,
    extra_compile_args=[
        *("-Os", "-std=gnu11", "-Wall", "-Wextra", "-fvisibility=hidden", "-ffreestanding"),
        *("-fno-stack-protector", "-mgeneral-regs-only", "-fPIC", "-shared", "-nostdlib"),
        "-Wl,-z,defs,-z,max-page-size=4096,-e,start",
    ],
)


def plain_compiler():
    """Without CFLAGS, which may ask for a sanitizer or for coverage."""
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))


class BuildWithAssembly(build_ext):
    def build_extensions(self):
        self.compiler.src_extensions = [*self.compiler.src_extensions, ".S"]
        super().build_extensions()

    def build_extension(self, extension):
        path = self.get_ext_fullpath(extension.name)
        if extension.name != AGENT.name:
            super().build_extension(extension)
        elif self.force or newer_group(AGENT.sources + AGENT.depends, path):
            self.mkpath(os.path.dirname(path))
            self.spawn([*plain_compiler(), *AGENT.extra_compile_args, "-o", path, *AGENT.sources])


class BuildLauncher(Command):
    """In the place of copying a script, this compiles the `ptcap` command."""

    def initialize_options(self):
        self.build_dir = None

    def finalize_options(self):
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self):
        return self.distribution.scripts

    def run(self):
        self.mkpath(self.build_dir)
        self.spawn(
            [*plain_compiler(), "-O2", "-o", f"{self.build_dir}/ptcap", *self.get_source_files()]
        )


setup(
    packages=list(PACKAGES),
    package_dir=ROOTS,
    package_data={"": ["py.typed", "*.pyi", "*.html", "*.css", "*.js", "*/*.js", "*.bin"]},
    include_package_data=False,
    ext_modules=[*EXTENSIONS, AGENT],
    scripts=["src/ptcap/launcher.c"],
    cmdclass={"build_ext": BuildWithAssembly, "build_scripts": BuildLauncher},
)
