"""What an x86-64 instruction can do to the flow of control."""

PLAIN = 0
CONDITIONAL = 1  # jcc
COUNTED = 2  # loop and jrcxz: conditional, but with no opposite and no long form
JUMP = 3
CALL = 4
INDIRECT_JUMP = 5
INDIRECT_CALL = 6
RETURN = 7
SYSCALL = 8
# The translator leaves the rest to single-stepping.
LEGACY_SYSCALL = 9  # int 0x80, sysenter
SOFTWARE_INTERRUPT = 10
FAR = 11  # far branches and iret, which can change mode
PUSH_FLAGS = 12  # copied like PLAIN, but shows a single-stepper's trap flag
POP_FLAGS = 13  # may set the trap flag
SPECIAL = 14  # invalid, touches the GS base, or starts a transaction
