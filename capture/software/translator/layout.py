"""Where things are in the memory that the translator shares with a process."""

# A thread's area, which GS points at.
SAVED = {"rax": 0, "rcx": 8, "rdx": 16, "rbp": 24, "rsi": 32, "rdi": 40, "r11": 48}
TRAP_SAVED = {"rax": 56, "rdx": 64, "rsi": 72, "rdi": 80, "r10": 88, "r11": 96}
ORIGIN = 104  # the offset in the cache of the code that called the trap routine
OLD_MASK = 112  # the signal mask, while the trap routine blocks everything
INDEX = 120  # where the next log entry goes, counting up to 0 at LOG_END
TARGET = 128  # of the indirect branch being looked up
OLD_MASK_ADDRESS = 136
GATE = 144  # the address of the table that tells which system calls trap
LOG = 192
AREA_SIZE = 1 << 20
LOG_END = AREA_SIZE - 64  # an entry or two may run past it

# The code cache.
MISS = 0  # what the zeros of an empty lookup table lead to
TRAP = 0x40
OPEN_GATE = 0x1000  # a row number for each system call; at +GATE_ROWS, 256 verdicts for each row
CLOSED_GATE = 0x2000  # seen from here, every verdict is 0: trap
GATE_ROWS = 0x10000
TABLE = 0x20000  # for each value of an address's low 16 bits, the offset of a landing
BLOCKS = 0x60000
