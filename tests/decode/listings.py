"""A little code with labels, and packets written one by one."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

from ptcap import decode
from tests.decode.pt_model import EXEC, FULL, MODES
from tests.decode.sessions import PID, Recording
from tests.judges.libipt_packets import encode
from tests.support import tool

BASE = 0x1000


@cache
def assemble(source):
    """The bytes, and each label's address. Labels that start with a capital are functions."""
    with tempfile.TemporaryDirectory() as folder:
        code, binary = Path(folder, "code.o"), Path(folder, "code")
        subprocess.run([tool("as"), "-o", code], input=f"{source}\n", text=True, check=True)
        subprocess.run([tool("objcopy"), "-Obinary", "-j.text", code, binary], check=True)
        symbols = subprocess.check_output([tool("nm"), "-n", code], text=True).splitlines()
        return binary.read_bytes(), {s.split()[2]: BASE + int(s.split()[0], 16) for s in symbols}


class Scene:
    def __init__(self, source):
        self.code, self.labels = assemble(source)

    def packets(self, text):
        """From words such as `psb tip_pge:start tnt:Tn tip_pgd`, or hex after `raw:`."""
        return b"".join(self._packet(*word.split(":")) for word in text.split())

    def _packet(self, name, *fields):
        if name == "psb":
            header = encode("mode", EXEC, MODES[64]) + b"".join(
                self._packet("fup", f) for f in fields
            )
            return encode("psb") + header + encode("psbend")
        if name == "raw":
            return bytes.fromhex(fields[0])
        if name == "tnt":
            return encode("tnt_8", len(fields[0]), int(fields[0].translate({84: "1", 110: "0"}), 2))
        if name.startswith("tip") or name == "fup":
            address = fields and (self.labels.get(fields[0]) or int(fields[0], 0))
            return encode(name, FULL, address) if address else encode(name, 0, 0)
        return encode(name, *(int(field, 0) for field in fields))

    def recording(self, directory, **options):
        starts = [(name, at) for name, at in self.labels.items() if name[0].isupper()]
        ends = [at for _, at in starts[1:]] + [BASE + len(self.code)]
        functions = {name: (at, end - at) for (name, at), end in zip(starts, ends, strict=False)}
        return Recording(directory, **options).code(BASE, self.code).names(functions)

    def session(self, directory, text, **options):
        return self.recording(directory, **options).trace(self.packets(text)).session()

    def story(self, session):
        """The labelled instructions that ran, with the kind of each gap in its place."""
        names = {address: name for name, address in self.labels.items()}
        told = (
            f"<{event.kind}>" if isinstance(event, decode.Gap) else names.get(event.address)
            for event in decode.instructions(session, tid=PID)
        )
        return " ".join(filter(None, told))
