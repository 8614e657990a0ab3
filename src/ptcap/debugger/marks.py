"""The addresses that gdb needs and the trace does not have. None is one that a program can use."""

OWN = 0xDEAD_0000_0000_0000  # everything from here up to the kernel's half is ptcap's
OWN_END = OWN + (1 << 48)

CODE = OWN  # for frames that ran no code of the program's
UNKNOWN_CALLERS = CODE  # a function, whose frame stands just after its start
SIGNAL_RETURN = CODE + 0x100
CODE_BYTES = b"\xcc" * 0x100 + bytes.fromhex("48c7c00f0000000f05").ljust(0x100, b"\xcc")

LINK_MAP = OWN + (1 << 32)
SIGNAL_CONTEXTS = OWN + (1 << 40)

# gdb wants each frame below its caller's, so those within a real one have a stack of their own.
HIGH_STACK = 0xDEAD_F000_0000_0000
LOW_STACK = 0x0DEA_DF00_0000
FRAME_SIZE = 1 << 20
